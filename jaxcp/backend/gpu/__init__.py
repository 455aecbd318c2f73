"""Schedules for GPUs, where a loop is dear and all of time is treated at once."""
