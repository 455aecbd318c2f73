"""A user's own online detector gets what a built-in one gets."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import signal

import jaxcp
from jaxcp import online
from tests.helpers import KEY, steps


class EwmaInfo(NamedTuple):
    alarm: jax.Array
    onset: jax.Array
    statistic: jax.Array
    valid: jax.Array
    average: jax.Array


class Ewma(online.Detector):
    mean: float = 0.0
    weight: float = 0.1

    def start(self):
        return 0.0

    def advance(self, average, point):
        average = (1 - self.weight) * average + self.weight * (point.x - self.mean)
        statistic = abs(average) / jnp.sqrt(self.weight / (2 - self.weight))
        alarm = statistic > self.threshold
        return jnp.where(alarm, 0.0, average), EwmaInfo(alarm, point.time, statistic, True, average)

    def expected_noise(self):
        return self.mean, 1.0


def test_batches_gaps_and_blocks():
    batch = np.stack([steps(seed, [50], [0]) for seed in range(70)])
    gapped = np.insert(batch, [10, 10], [np.nan, np.inf], axis=1)
    state, first = online.run(Ewma(np.inf), gapped[:, :20])
    _, second = online.run(Ewma(np.inf), gapped[:, 20:], state)
    averages = np.delete(np.hstack([first.average, second.average]), [10, 11], 1)
    np.testing.assert_allclose(averages, signal.lfilter([0.1], [1, -0.9], batch), atol=1e-6)
    assert np.flatnonzero(~first.valid[0]).tolist() == [11]
    assert not online.run(Ewma(3.0, mean=1e9), gapped[:, :20] + 1e9)[1].valid[:, :10].any()


def test_its_threshold_matches_the_textbook():
    # Lucas and Saccucci (1990): a weight of 0.1 and a limit of 2.814 give an average run length of 500.
    assert online.calibrate(KEY, Ewma(1.0, mean=5.0), 500).threshold == pytest.approx(2.814, abs=0.02)


def test_saving_checks_its_fields(tmp_path):
    detector, path = Ewma(3.0, mean=5e6), tmp_path / "state"
    online.save(path, detector, online.State(jnp.int32(7), jnp.float32(0.5)))
    assert online.load(path, detector.with_threshold(2.0)) == (7, 0.5)
    for other, cause in (
        (Ewma(3.0, mean=5e6 + 4), "mean"),
        (Ewma(3.0, 5e6, 0.2), "weight"),
        (online.cusum(), "kind"),
    ):
        with pytest.raises(ValueError, match=f"whose {cause} was"):
            online.load(path, other)


class WholeStart(Ewma):
    def start(self):
        return 0


class NoInfo(Ewma):
    def advance(self, average, point):
        return average, point.x > self.threshold


class Growing(Ewma):
    def advance(self, average, point):
        return jnp.stack([average, point.x]), online.Info(False, 0, point.x)


@pytest.mark.parametrize(
    ("detector", "cause"),
    [(WholeStart, "must give a float"), (NoInfo, "must return an online.Info"), (Growing, "shapes")],
)
def test_slips_are_named(detector, cause):
    with pytest.raises(ValueError, match=cause):
        online.run(detector(3.0), [1.0, 2.0])


def test_each_built_in_info_has_its_own_fields_and_blanks_for_the_rest():
    cusum, focus = (online.run(detector, [1.0])[1] for detector in (online.cusum(), online.focus()))
    assert cusum._fields == ("alarm", "onset", "statistic", "valid")
    assert focus._fields == (*cusum._fields, "overflowed")
    assert cusum.overflowed is focus.cp_prob is None


class Scaled(jaxcp.models.Model):
    scale: float = 1.0

    positive = ("scale",)

    def empty(self, num_covariates):
        return 0.0

    def add(self, stats, x, context):
        return stats, -x / self.scale


def test_a_model_s_positive_priors_are_checked():
    with pytest.raises(ValueError, match="scale must be a positive"):
        jaxcp.bocd([1.0, 2.0], model=Scaled(-1.0))
