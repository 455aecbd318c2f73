"""Hashes of tree structures, and how well a sampler moves between them."""

from jaxcp.topology.metrics import Estimate
from jaxcp.topology.tracking import Tracker, TrackerInfo, TrackerState, tracker

__all__ = ["Estimate", "Tracker", "TrackerInfo", "TrackerState", "tracker"]
