"""Tests whose null distribution comes from the series itself."""
