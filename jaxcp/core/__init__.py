"""Input checks, batching and loop schedules that every array function shares."""
