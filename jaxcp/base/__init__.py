"""What everything else is built on: checks, pytrees, gaps, arithmetic and stored files."""
