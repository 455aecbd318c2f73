"""`detect` and `screen`."""
