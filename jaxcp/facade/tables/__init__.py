"""One reading of a table and its times, for Python, the command line and the wave guard."""
