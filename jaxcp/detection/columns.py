"""Call the array functions on the host's columns, of any length and number, with few compilations."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxcp.backend.devices import device_for
from jaxcp.base import checks
from jaxcp.detection import blocks
from jaxcp.detection.arguments import as_periods, check_cycles, in_usual_steps, span_of
from jaxcp.detection.deciding import CHANNEL_FIELDS, Changes
from jaxcp.detection.find_changes import TIMED_FIELDS, find_changes
from jaxcp.detection.questions import HostChanges, Noise, Period, Question, Watch
from jaxcp.detection.recent_change import recent_change

__all__ = ["HostChanges", "Noise", "Period", "Question", "Watch"]

LONGEST = 2**22
_LONGEST_AS_IT_IS = 2**17
_SHORTEST_PADDED, _SHORTEST_OF_MANY = 256, 20
_LONG_SERIES = 2**12
_MANY_SERIES = 256
_SERIES_A_CALL = 64
_FINELY_PADDED, _FINE_STEP = 512, 64  # up to the first length, pad to a multiple of the second
_LEADING_BITS = 4  # of a large problem's length are kept, so padding adds at most an eighth
_POINTS_A_COMPILATION = 500_000  # take about as long to analyse as one more program takes to compile
_PLAIN_EXPONENT = 40
_LARGEST = 1e37  # a larger value, which float32 might not hold, is a fill value all the same
_FIELDS_WITH_UNITS = (
    *("fitted", "season", "size", "size_low", "size_high", "incident", "sd", "missable_size", "level"),
)
_ALPHA = checks.Rule("from 0.0001 to 0.5", lambda x: (x >= 1e-4) & (x <= 0.5))

HostResult = Any
"""`Changes` or `RecentChange`, whose fields are NumPy arrays."""
_Analysis = Callable[[np.ndarray, Question], HostResult]


def check_options(alpha: float, seed: int, noise: Noise, n: int) -> None:
    """Refuse what can't be done, before any work."""
    _ALPHA.check_scalar(alpha=alpha)
    checks.check_static_count(minimum=0, seed=seed)
    checks.check_choice(("auto", "independent"), noise=noise)
    if n > LONGEST:
        raise ValueError(
            f"data must have at most {LONGEST:,} rows, got {n:,}; average it in blocks, or use segment"
        )


def find_jointly(columns: np.ndarray, question: Question) -> HostChanges:
    """The changes that `columns[count, n]` share, as NumPy arrays."""
    _check_period([question])
    n = columns.shape[1]
    if n > _LONGEST_AS_IT_IS:
        return blocks.find_in_blocks(find_jointly, columns, question, -(-n // _LONGEST_AS_IT_IS))
    return _trimmed(_padded_call(partial(_changes, channels=True), columns, question, _padded_length(n)), n)


def changes_of_each(
    series: Sequence[np.ndarray], questions: Sequence[Question]
) -> Iterator[tuple[int, HostChanges]]:
    """Each series' number and its own changes, in no set order, so that they need not all be kept.

    The series may have any lengths. Their questions may differ in `time`, `weights` and `likely_periods`.
    """
    _check_period(questions)
    for length, width, numbers in _calls(series, questions):
        if width > 1:
            yield from _in_batches(_changes, series, questions, numbers, length, width)
            continue
        for number in numbers:  # with the program of `detect`
            column, question = np.asarray(series[number], np.float64)[None], questions[number]
            if length > _LONGEST_AS_IT_IS:
                found = find_jointly(column, question)
            else:
                found = _padded_call(partial(_changes, channels=True), column, question, length)
            found = found._replace(**{name: getattr(found, name)[0] for name in CHANNEL_FIELDS})
            yield number, _trimmed(found, column.size)


def recent_change_of_each(
    series: Sequence[np.ndarray], questions: Sequence[Question], watch: Watch
) -> Iterator[tuple[int, HostResult]]:
    """As `changes_of_each`, for `recent_change`. Of a very long series it reads the last 131,072 rows."""
    checks.COUNT.check_scalar(
        recent=watch.recent, reference=1 if watch.reference is None else watch.reference
    )
    num_skipped = [max(len(values) - _LONGEST_AS_IT_IS, 0) for values in series]
    if any(num_skipped) and watch.recent + (watch.reference or 1) > _LONGEST_AS_IT_IS:
        raise ValueError(f"recent and reference must together be at most {_LONGEST_AS_IT_IS:,} rows")
    ends = [values[skipped:] for values, skipped in zip(series, num_skipped)]
    questions = [
        question._replace(time=question.time[skipped:], weights=question.weights[skipped:])
        for question, skipped in zip(questions, num_skipped)
    ]
    _check_period(questions)
    for length, width, numbers in _calls(ends, questions):
        for number, found in _in_batches(partial(_recent, watch), ends, questions, numbers, length, width):
            yield number, _after_skipping(found, num_skipped[number])


def _check_period(questions: Sequence[Question]) -> None:
    """Refuse a given period that is too long for every series."""
    periods = as_periods(questions[0].period, (), may_be_any=True) if questions else None
    if periods is not None and periods.given is not None:
        check_cycles(periods, max(span_of(in_usual_steps(own.time, own.time.shape)) for own in questions))


def _changes(values: np.ndarray, question: Question, channels: bool = False) -> HostResult:
    return find_changes(jax.random.key(0), values, channels=channels, **question._asdict())


def _recent(watch: Watch, values: np.ndarray, question: Question) -> HostResult:
    options = question._asdict() | watch._asdict()
    del options["noise"]
    return recent_change(values, **options)


def _after_skipping(found: HostResult, num_rows: int) -> HostResult:
    if not num_rows:
        return found
    places = {name: getattr(found, name) for name in ("location", "reference_start", "recent_start")}
    season = np.pad(found.season, (num_rows, 0), constant_values=np.nan)
    return found._replace(
        season=season, **{name: row + num_rows * (row >= 0) for name, row in places.items()}
    )


def _padded_length(n: int, is_large: bool = False) -> int:
    if is_large or n > _LONG_SERIES:
        step = 2 ** max(n.bit_length() - _LEADING_BITS, 0)
    else:
        step = _FINE_STEP if n <= _FINELY_PADDED else 2 ** (n - 1).bit_length()
    return max(n + -n % step, _SHORTEST_OF_MANY if is_large else _SHORTEST_PADDED)


def _groups(series: Sequence[np.ndarray], questions: Sequence[Question]) -> Iterator[tuple[int, list[int]]]:
    """A padded length, and the numbers of series that can share calls. Padding may spare a compilation."""
    by_length = defaultdict(list)
    for number, values in enumerate(series):
        by_length[_padded_length(len(values), len(series) > _MANY_SERIES)].append(number)
    groups = defaultdict(list)
    length = waste = 0
    for own_length in sorted(by_length, reverse=True):
        waste += (length - own_length) * len(by_length[own_length])
        if not 0 < length <= _LONGEST_AS_IT_IS or waste > _POINTS_A_COMPILATION:
            length, waste = own_length, 0
        for number in by_length[own_length]:
            groups[length, tuple(questions[number].likely_periods)].append(number)
    return ((length, numbers) for (length, _), numbers in groups.items())


def _calls(
    series: Sequence[np.ndarray], questions: Sequence[Question]
) -> Iterator[tuple[int, int, list[int]]]:
    """`_groups`, each with how many series to take in one call."""
    groups = list(_groups(series, questions))
    waste: Counter[int] = Counter()
    for length, numbers in groups:
        waste[length] += length * max(_SERIES_A_CALL - len(numbers), 0)
    for length, numbers in groups:
        # Series with times of their own make many small groups, which are worth a program for one series.
        is_too_small = 2 * len(numbers) < _SERIES_A_CALL and waste[length] > _POINTS_A_COMPILATION
        is_batched = len(series) > _MANY_SERIES and length <= _LONG_SERIES and not is_too_small
        yield length, _SERIES_A_CALL if is_batched else 1, numbers


def _in_batches(
    analyse: _Analysis,
    series: Sequence[np.ndarray],
    questions: Sequence[Question],
    numbers: list[int],
    length: int,
    width: int,
) -> Iterator[tuple[int, HostResult]]:
    for first in range(0, len(numbers), width):
        batch = numbers[first : first + width]
        values, time, weights = np.full((3, width, length), np.nan)
        for row, number in enumerate(batch):
            n, question = len(series[number]), questions[number]
            values[row, :n], time[row, :n], weights[row, :n] = series[number], question.time, question.weights
        found = _padded_call(analyse, values, question._replace(time=time, weights=weights), length)
        for row, number in enumerate(batch):
            yield number, _trimmed(found._make(field[row] for field in found), len(series[number]))


def _padded_call(analyse: _Analysis, columns: np.ndarray, question: Question, length: int) -> HostResult:
    """The result keeps the padding."""

    def padded(values: np.ndarray) -> np.ndarray:
        widths = [(0, 0)] * (values.ndim - 1) + [(0, length - values.shape[-1])]
        return np.pad(values, widths, constant_values=np.nan)

    units = _units(columns)
    with np.errstate(over="ignore"):
        scaled = np.clip(columns / units[:, None], -_LARGEST, _LARGEST)
    # With times of its own, a series that is too short for a given period is not valid, and stops no others.
    time = np.broadcast_to(padded(question.time), (len(columns), length))
    question = question._replace(time=time, weights=padded(question.weights))
    with device_for(columns.size):
        found = jax.device_get(analyse(padded(scaled), question))
    if (units == 1).all():
        return found
    names = set(_FIELDS_WITH_UNITS).intersection(found._fields)
    return found._replace(**{name: (getattr(found, name).T * units).T for name in names})


def _trimmed(found: HostResult, n: int) -> HostResult:
    names = TIMED_FIELDS if isinstance(found, Changes) else ("season",)
    return found._replace(**{name: getattr(found, name)[..., :n] for name in names})


def _units(columns: np.ndarray) -> np.ndarray:
    """A power of two for each column whose usual size is near the ends of float32's range, and else 1."""
    is_counted = np.isfinite(columns) & (columns != 0)
    _, exponents = np.frexp(columns)
    usual = np.ma.median(np.ma.masked_where(~is_counted, exponents), 1).filled(0).astype(int)
    return np.ldexp(1.0, np.where(abs(usual) > _PLAIN_EXPONENT, usual - 1, 0))
