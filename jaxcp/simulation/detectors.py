"""Check a detector that is given to `compare`, and choose its judge."""

import inspect
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import Array
from jax.tree_util import Partial
from jaxtyping import PyTree

from jaxcp import online
from jaxcp.base import checks
from jaxcp.bayes.filtering import Bocd
from jaxcp.bayes.smoothing import ChangepointPosterior
from jaxcp.detection.deciding import Changes
from jaxcp.segmentation.segment import Segmentation, SegmentationPath
from jaxcp.simulation.judges import ByDecision, ByEvidence, ByGain, ByOption, ByPenalty, Call, Judge, OfStream
from jaxcp.simulation.readings import Reading, read

Detector = Callable[..., PyTree] | online.Detector  # the function is of (y) or (key, y)

_CALLERS_FRAME = 6  # above `_warn`, `judge_of`, the plan, `compare` and its `entry_point`


class Uncalibrated(NamedTuple):
    """What `uncalibrated` returns."""

    detector: Detector


def uncalibrated(detector: Detector) -> Uncalibrated:
    """Mark a detector for `compare` to score by its own decision, with no threshold set for it."""
    return Uncalibrated(detector)


def _stream(detector: online.Detector, series: Array, *, threshold: Array | None = None) -> PyTree:
    return online.run(detector if threshold is None else detector.with_threshold(threshold), series)


def judge_of(
    name: str, detector: Detector | Uncalibrated, trace: Callable[[Callable[..., None]], object]
) -> Judge:
    """Choose by the detector's options and its result. `trace` traces a function of `(key, series)`."""
    is_own = isinstance(detector, Uncalibrated)
    given = detector.detector if isinstance(detector, Uncalibrated) else detector
    function = Partial(_stream, given) if isinstance(given, online.Detector) else given
    _check_function(name, function)
    call = Call.of(function)
    options = {option.name: option.default for option in inspect.signature(function).parameters.values()}
    needs_penalty = _is_unset(options, "penalty") and options.get("num_changes") is None and not is_own
    tried = []

    def try_out(key: Array, series: Array) -> None:
        result = call(key, series, **({"penalty": 1.0} if needs_penalty else {}))
        _check_channels(name, given, result, series)
        tried.extend([result, read(result)])  # tracers, of which only the types and shapes are used

    trace(try_out)
    result, reading = tried
    _check_reading(name, type(result), reading, is_own)
    if is_own:
        return ByDecision(call)
    if isinstance(given, online.Detector):
        return OfStream(call, ("threshold",))
    if (judge := _judge_by_options(call, options, result, reading)) is not None:
        return judge

    advice = "Pass the detector itself, with functools.partial for its options, or a function (y, penalty)"
    if reading.statistic is None:
        _warn(f"{name} has no statistic or penalty to set, so it keeps its own false-positive rate. {advice}")
        return ByDecision(call)
    if isinstance(result, Changes):
        _warn(f"{name} hides alpha, so its power counts only the changes found at its own. {advice}")
    return Judge(call)


def _judge_by_options(
    call: Call, options: dict[str, object], result: PyTree, reading: Reading
) -> Judge | None:
    if isinstance(result, Bocd) and "threshold" in options:
        return ByOption(call, ("threshold",))
    if isinstance(result, Changes) and "alpha" in options:
        return ByOption(call, ("alpha",), sign=-1)
    if isinstance(result, ChangepointPosterior) and "hazard" in options:
        return ByEvidence(call)
    if isinstance(result, Segmentation) and options.get("num_changes") is not None:
        return ByGain(call)
    if reading.statistic is None and "penalty" in options:
        names = ("penalty", "point_penalty") if _is_unset(options, "point_penalty") else ("penalty",)
        return ByPenalty(call, names)
    return None


def _is_unset(options: dict[str, object], name: str) -> bool:
    return name in options and (options[name] is None or options[name] is inspect.Parameter.empty)


def _check_reading(name: str, kind: type, reading: Reading, is_own: bool) -> None:
    if is_own and reading.detected is None:
        raise ValueError(f"{name} is uncalibrated, so its result must have .detected or .is_change")
    if reading.statistic is None and reading.detected is None:
        raise ValueError(
            f"{name} must return a number, or a result with .statistic or .is_change; got {kind.__name__}"
        )
    if shape := np.shape(reading.statistic):  # type: ignore[arg-type]
        raise ValueError(f"{name} must give one statistic a series, got shape {shape}")


def _check_function(name: str, function: Callable[..., PyTree]) -> None:
    checks.check_callable("(y) or (key, y), or an online detector", **{name: function})
    module = str(getattr(getattr(function, "func", function), "__module__", ""))
    if module.startswith("jaxcp.facade."):
        raise ValueError(f"{name} must be an array function, such as find_changes, which is behind detect")
    if module.startswith("jaxcp.online.") and inspect.isfunction(function):
        raise ValueError(
            f"{name} must be an online detector, such as online.cusum(); got the function itself"
        )


def _check_channels(name: str, detector: Detector, result: PyTree, series: Array) -> None:
    """Most detectors would take the channels for a batch."""
    if isinstance(detector, online.Detector):
        is_batch = detector.point_shape != series.shape[:-1]
    else:
        num_own_axes = 1 if isinstance(result, SegmentationPath) else 0
        is_batch = np.ndim(getattr(result, "valid", True)) > num_own_axes
    if is_batch:
        raise ValueError(
            f"{name} must judge a series of shape {series.shape} as one. For channels, give it an option such as "
            "cost=costs.Channels(), model=models.Channels() or channels=True"
        )


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=_CALLERS_FRAME)
