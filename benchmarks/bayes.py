"""BOCD and FOCuS beside their peers."""

import fast_bocpd
import focus_cpt
import jax
import numpy as np

import jaxcp
from benchmarks.timing import Row, timed
from jaxcp import online

PRIOR = {"mu0": 0.0, "kappa0": 1.0, "alpha0": 3.0, "beta0": 3.0}
CHANGE_AT, LONGEST_DELAY = 200, 100


def peer(cap):
    return fast_bocpd.BOCPD(
        fast_bocpd.GaussianNIG(**PRIOR), fast_bocpd.ConstantHazard(25), max_run_length=cap
    )


def assert_agree(cp_prob, x, cap):
    """fast-bocpd counts run lengths from 0, and before the hazard takes its share."""
    model = peer(cap)
    theirs = [0.96 * model.update(value)[0][1] for value in x.astype(float)]
    np.testing.assert_allclose(cp_prob[2:], theirs[2:], atol=1e-4)


def batch(n, count):
    x = np.random.default_rng(n).standard_normal((count, n)).astype("float32")
    on_device = jax.device_put(x)
    ours = timed(lambda: jaxcp.bocd(on_device, **PRIOR))
    theirs = timed(lambda: [peer(n).batch_update(row) for row in x[:8].astype(float)])
    assert_agree(ours.result.cp_prob[0], x[0], n)
    theirs = theirs._replace(seconds=theirs.seconds * count / 8)
    return Row(f"`bocd`, batch, n = {n:,}", "fast-bocpd", ours, theirs, count * n * n / 2, "cell")


def streams():
    # Changes every 200 points keep runs under the cap, where the two libraries treat them alike.
    x = np.random.default_rng(0).standard_normal(10**5) + 4 * (np.arange(10**5) // 200 % 2) - 2
    on_device, detector = jax.device_put(x), online.bocd(max_run_length=500, **PRIOR)
    ours, theirs = timed(lambda: online.run(detector, on_device)), timed(lambda: peer(500).batch_update(x))
    assert_agree(ours.result[1].cp_prob[:2000], x[:2000], 500)
    yield Row("`online.bocd`, one stream of 10⁵, cap 500", "fast-bocpd", ours, theirs, len(x), "point")

    state, model = ours.result[0], peer(500)
    model.batch_update(x[:1000])
    ours, theirs = timed(lambda: detector.step(state, 0.5)), timed(lambda: model.update(0.5))
    yield Row("the same, one `step` from Python", "fast-bocpd", ours, theirs, 1, "point")

    x = np.random.default_rng(0).standard_normal(10**6)
    on_device, detector = jax.device_put(x), online.focus(threshold=np.inf)
    ours = timed(lambda: online.run(detector, on_device))
    theirs = timed(lambda: focus_cpt.focus_offline(x, threshold=np.inf, type="univariate", family="gaussian"))
    np.testing.assert_allclose(
        2 * ours.result[1].statistic, theirs.result["stat"][:, 0], rtol=2e-3, atol=1e-3
    )
    yield Row("`online.focus`, one stream of 10⁶", "focus-cpt", ours, theirs, len(x), "point")


def delays(num_streams=8192):
    """The peer stops at its first alarm too. Its statistic is twice ours."""
    threshold, rng = 7.0, np.random.default_rng(0)

    def by_peer():
        is_changed = np.arange(CHANGE_AT + LONGEST_DELAY) >= CHANGE_AT
        streams = rng.standard_normal((num_streams, len(is_changed))) + is_changed
        options = {"threshold": 2 * threshold, "type": "univariate", "family": "gaussian"}
        counts = np.array([focus_cpt.focus_offline(x, **options)["detection_time"] for x in streams], float)
        return np.mean(counts[counts > CHANGE_AT] - 1 - CHANGE_AT)

    detector, key = online.focus(threshold=threshold), jax.random.key(0)
    ours = timed(lambda: online.delay(key, detector, shift=1.0, change_at=CHANGE_AT, num_streams=num_streams))
    theirs = timed(by_peer)
    assert abs(ours.result.mean - theirs.result) < 6 * ours.result.std_error
    return Row("`online.delay` of FOCuS, 1 sd", "focus-cpt", ours, theirs, num_streams, "stream")


def rows(options):
    yield batch(200, 500)
    yield batch(1000, 32)
    yield from streams()
    yield delays()
