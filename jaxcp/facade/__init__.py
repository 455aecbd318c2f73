"""The NumPy facade: real tables in, reports out."""
