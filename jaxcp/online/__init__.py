"""Detectors for streams: a fixed-size state, `init` and `step`."""

from jaxcp.online.false_alarms import calibrate
from jaxcp.online.functional_cusum import focus
from jaxcp.online.page_cusum import cusum
from jaxcp.online.run_lengths import bocd
from jaxcp.online.storage import load, save
from jaxcp.online.stream import Detector, Info, State, run

__all__ = ["Detector", "Info", "State", "bocd", "calibrate", "cusum", "focus", "load", "run", "save"]
