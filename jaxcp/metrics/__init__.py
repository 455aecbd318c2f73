"""Changepoints as lists, and scores of found ones against true ones.

Changes are lists of indices, or boolean masks `[..., n]` such as `.is_change`. On masks, `covering`, `f1_score`
and `hausdorff` are array functions: they take batches, run inside `jit` and `sweep`, and take time linear in n.
"""

from jaxcp.metrics.of_lists import locations
from jaxcp.metrics.scores import covering, detection_delay, f1_score, hausdorff

__all__ = ["covering", "detection_delay", "f1_score", "hausdorff", "locations"]
