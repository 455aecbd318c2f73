import numpy as np
import pytest
import scipy.stats

import jaxcp
from jaxcp import Verdict
from jaxcp.detection import columns
from jaxcp.detection.tails import student_tail
from tests.detect_cases import after
from tests.null_series import NOISES
from tests.recent_cases import SHIFTS, is_flagged, judge_all, penicillin_alarms, share_right

T = np.arange(90)
NOISE = np.random.default_rng(0).normal(size=90)
FALLEN = 100 + NOISE - 10 * after(84, 90)


def judge(y, **options):
    found = judge_all([y], **options)
    return found._make(field[0] for field in found)


@pytest.mark.parametrize("freedom", [3.0, 10.0, 100.0])
def test_the_tail_of_t_errs_little_and_on_the_safe_side(freedom):
    chances = np.array([0.1, 1e-2, 1e-4])
    t = scipy.stats.t.isf(chances, freedom)
    ratio = student_tail(t**2, freedom) / chances
    assert 0.95 < ratio.min() <= ratio.max() < 1.5


@pytest.mark.slow
def test_a_shift_is_described_by_plain_means():
    found = judge(FALLEN)
    level = FALLEN[:75].mean()
    assert (found.verdict, found.location) == (Verdict.CHANGE, 84)
    assert (found.reference_start, found.recent_start) == (0, 75)
    assert found.level == pytest.approx(level, abs=1e-3)
    assert found.size == pytest.approx(FALLEN[84:].mean() - level, abs=1e-3)
    assert found.relative_size == pytest.approx(found.size / level, rel=1e-3)
    assert found.size_in_sds == pytest.approx(found.size / NOISE[:75].std(), rel=0.15)


@pytest.mark.slow
def test_only_shifts_of_the_given_direction_and_size_count():
    assert is_flagged(judge(FALLEN, direction="down", min_change=0.08))
    assert not is_flagged(judge(FALLEN, direction="up"))
    assert not is_flagged(judge(FALLEN, min_change=0.12))
    assert judge(FALLEN, direction="down").p_value == pytest.approx(judge(FALLEN).p_value / 2, rel=0.01)


@pytest.mark.slow
def test_the_reference():
    stepped = NOISE + 10 * after(40, 90)
    assert judge(stepped).reference_start == 40
    given = judge(stepped, recent=5, reference=20)
    assert (given.reference_start, given.recent_start) == (65, 85)
    assert judge(np.where(T % 2, np.nan, NOISE), recent=5).recent_start == 80
    assert judge(NOISE[:18]).verdict == Verdict.INCONCLUSIVE


@pytest.mark.slow
def test_a_reference_without_noise():
    found = judge_all([np.where(T < 89, 100, 50), np.where(T < 82, 0, 1), np.where(T < 89, T, 40), T, T > 30])
    assert is_flagged(found).tolist() == [True, True, True, False, False]
    assert found.location[:3].tolist() == [89, 82, 89]


@pytest.mark.slow
@pytest.mark.parametrize("name", SHIFTS)
def test_shifts(name):
    count, least = 100, SHIFTS[name].least
    assert share_right(SHIFTS[name], count, seed=0) >= least - 2 * np.sqrt(least * (1 - least) / count)


@pytest.mark.slow
@pytest.mark.parametrize("n", [30, 90])
def test_false_alarms(n):
    """benchmarks/monitoring.py measures more series, and longer ones."""
    for name, (promise, draw) in NOISES.items():
        if promise:
            rate = is_flagged(judge_all(draw(np.random.default_rng(0), (120, n)))).mean()
            assert rate <= promise + 0.025, name


@pytest.mark.slow
def test_false_alarms_over_a_family():
    found = judge_all(NOISES["AR(1), φ = 0.6"][1](np.random.default_rng(1), (2000, 90)))
    assert is_flagged(found).mean() <= 0.07
    assert (jaxcp.adjust_p_values(found.p_value.reshape(40, 50)).min(1) <= 0.05).mean() <= 0.07
    assert jaxcp.adjust_p_values(found.p_value).min() > 0.05


@pytest.mark.slow
def test_penicillin_is_flagged_as_its_batches_arrive(data):
    assert 91 <= penicillin_alarms(data)[0] <= 93


@pytest.mark.slow
def test_series_of_unequal_lengths():
    series = [FALLEN, FALLEN[30:] * 1e200, NOISE[:50], NOISE[:3], NOISE[:0]]
    questions = [columns.Question(T[: len(y)], np.ones(len(y)), None, (), "auto", 0.05) for y in series]
    found = dict(columns.recent_change_of_each(series, questions, columns.Watch()))
    assert [found[number].verdict for number in range(5)] == [1, 1, 0, -1, -1]
    assert (found[0].location, found[1].location) == (84, 54)
    assert found[1].size == pytest.approx(-1e201, rel=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recent": 0}, "recent"),
        ({"reference": 2.5}, "reference"),
        ({"direction": "left"}, "direction"),
        ({"min_change": -0.1}, "min_change"),
        ({"alpha": 2}, "alpha"),
        ({"period": 46}, "at least twice"),
    ],
)
def test_wrong_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        jaxcp.recent_change(NOISE, **options)
