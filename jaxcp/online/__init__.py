"""Detectors for streams: a fixed-size state, `init` and `step`."""

from jaxcp.online._bocd import bocd
from jaxcp.online._cusum import cusum
from jaxcp.online._focus import focus
from jaxcp.online.false_alarms import calibrate
from jaxcp.online.storage import load, save
from jaxcp.online.stream import Detector, Info, State, run

__all__ = ["Detector", "Info", "State", "bocd", "calibrate", "cusum", "focus", "load", "run", "save"]
