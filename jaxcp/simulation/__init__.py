"""Monte Carlo: calibration, sweeps and comparisons, with their checkpoints."""
