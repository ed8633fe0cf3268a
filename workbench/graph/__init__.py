"""A network as plain data: its layers, their wiring, their shapes and their parameters."""
