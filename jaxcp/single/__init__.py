"""At most one change: the best split, and thresholds and tests for it."""
