"""Detectors that see the whole series."""
