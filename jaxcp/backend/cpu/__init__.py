"""Schedules and tricks for CPUs, where a loop is cheap and the cache is small."""
