"""The wave guard on wave dicts and long tables."""
