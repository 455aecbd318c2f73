"""Many changes."""
