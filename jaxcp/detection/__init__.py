"""The statistics behind `detect` and `screen`."""
