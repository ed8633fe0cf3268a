"""Networks and input data in files. Opening one never runs code."""
