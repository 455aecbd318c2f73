"""A report on how well a tree sampler mixes."""

from jaxcp.facade.trees.check import topology_report
from jaxcp.facade.trees.report import TopologyReport

__all__ = ["TopologyReport", "topology_report"]
