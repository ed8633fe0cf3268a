"""Child processes that run networks and scripts, and the records that they leave."""
