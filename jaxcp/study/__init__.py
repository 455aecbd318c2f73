"""The study "Comparing Like with Like", declared on `sweep` and `compare`."""
