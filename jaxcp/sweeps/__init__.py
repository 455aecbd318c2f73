"""Monte Carlo sweeps in chunks, over devices, with checkpoints."""
