"""Detectors for streams: a fixed-size state, `init` and `step`."""

from jaxcp.online.delays import Delay, DelayCurve, delay, delay_curve
from jaxcp.online.detector import Detector, Info, Setting, run
from jaxcp.online.false_alarms import calibrate
from jaxcp.online.functional_cusum import FocusInfo, focus
from jaxcp.online.page_cusum import cusum
from jaxcp.online.run_lengths import BocdInfo, bocd
from jaxcp.online.storage import load, save
from jaxcp.online.stream import Point, State

__all__ = [
    "BocdInfo",
    "Delay",
    "DelayCurve",
    "Detector",
    "FocusInfo",
    "Info",
    "Point",
    "Setting",
    "State",
    "bocd",
    "calibrate",
    "cusum",
    "delay",
    "delay_curve",
    "focus",
    "load",
    "run",
    "save",
]
