"""A record as text, HTML or a figure. Users' text stays text in all of them."""
