"""The scores on masks and on lists, against their definitions; and the test signals."""

import itertools
import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcp
from jaxcp import metrics, signals
from tests.helpers import KEY, gpu_schedule, mesh_of


def segments(changes, n):
    return [set(range(*pair)) for pair in itertools.pairwise(sorted({0, *changes, n}))]


def covering(true, found, n):
    overlaps = (len(a) * max(len(a & b) / len(a | b) for b in segments(found, n)) for a in segments(true, n))
    return sum(overlaps) / n


def f1_score(true, found, margin):
    true, unused = sorted({0, *true}), {0, *found}
    total = len(true) + len(unused)
    matches = 0
    for target in true:
        distance, nearest = min(((abs(guess - target), guess) for guess in unused), default=(math.inf, None))
        if distance <= margin:
            unused.remove(nearest)
            matches += 1
    return 2 * matches / total


def hausdorff(true, found):
    pairs = (true, found), (found, true)
    return max((min((abs(a - b) for b in to), default=math.inf) for of, to in pairs for a in of), default=0)


def random_masks(count=300, n=40):
    """From empty to full."""
    rng = np.random.default_rng(0)
    return rng.random((2, count, n)) < rng.choice([0, 0.03, 0.1, 0.3, 0.7, 1], (2, count, 1))


SCORES = {
    "covering": (partial(metrics.covering, n=40), partial(covering, n=40)),
    "f1": (partial(metrics.f1_score, margin=3), partial(f1_score, margin=3)),
    "hausdorff": (metrics.hausdorff, hausdorff),
}


@pytest.mark.parametrize("name", SCORES)
def test_masks_and_lists_match_the_definition(name):
    score, definition = SCORES[name]
    true, found = random_masks()
    pairs = list(zip(metrics.locations(true), metrics.locations(found)))
    expected = [definition(*pair) for pair in pairs]
    np.testing.assert_allclose(score(true, found), expected, rtol=1e-6)
    np.testing.assert_allclose([score(*pair) for pair in pairs], expected)
    np.testing.assert_allclose(list(map(score, true, found)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", SCORES)
def test_every_way_to_call_gives_the_same(name):
    score, _ = SCORES[name]
    true, found = random_masks(64)
    expected = score(true, found)
    same = partial(np.testing.assert_allclose, desired=expected, rtol=1e-6)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        same(jax.jit(jax.vmap(score))(true, found))
    with jax.enable_x64():
        same(score(true, found))
    with gpu_schedule():
        same(score(true, found))
    split = jax.P("x")
    same(jax.shard_map(score, mesh=mesh_of(2), in_specs=split, out_specs=split)(true, found))
    np.testing.assert_allclose(np.diag(score(true[:, None], found)), expected, rtol=1e-6)
    for count in (3, 5, 7):  # the later shapes are rounded up
        by_list = [score(metrics.locations(true[9]), row) for row in found[:count]]
        np.testing.assert_allclose(score(true[9], found[:count]), by_list, rtol=1e-6)


@pytest.mark.slow
def test_annotators_padding_and_long_series():
    _, found = random_masks(20)
    annotators = {"a": [5, 20], "b": [6], "c": []}
    for score in (metrics.covering, metrics.f1_score):
        np.testing.assert_allclose(score(annotators, found), [score(annotators, row) for row in found], 1e-6)

    lengths = np.arange(21, 41)
    found &= np.arange(40) < lengths[:, None]
    expected = [covering([5, 20], changes, n) for changes, n in zip(metrics.locations(found), lengths)]
    np.testing.assert_allclose(metrics.covering([5, 20], found, lengths), expected, 1e-6)
    assert np.isnan(metrics.covering([30], found, lengths)[0])

    true, found = np.random.default_rng(1).random((2, 300_001)) < 0.1
    for score in (metrics.covering, metrics.f1_score, metrics.hausdorff):
        assert jax.jit(score)(true, found) == pytest.approx(score(true, found), rel=1e-5)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: metrics.covering([1], [2]), "must be given unless"),
        (lambda: metrics.hausdorff(np.ones(4, bool), np.ones(5, bool)), "one length, got 4 and 5"),
        (lambda: metrics.f1_score(np.ones((2, 4), bool), np.ones((3, 4), bool)), "batches that broadcast"),
        (lambda: metrics.f1_score([9], np.ones((3, 4), bool)), "change at 9"),
        (lambda: metrics.covering([1], np.ones((3, 4), bool), 5), "at most the masks' length"),
        (lambda: jax.jit(metrics.hausdorff)(jnp.arange(3), jnp.arange(3)), "must be a boolean mask"),
        (lambda: signals.steps(KEY, 10, 3, min_size=3), "n must be at least 12"),
        (lambda: signals.steps(KEY, 10, 1, min_jump=4.0), "max_jump must be at least"),
    ],
)
def test_wrong_calls(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


@pytest.mark.parametrize(
    ("signal", "n", "first", "last", "num_changes", "sd"),
    [
        (signals.blocks, 2048, 205, 1659, 11, 10),
        (signals.fms, 497, 139, 333, 6, 0.3),
        (signals.mix, 560, 11, 491, 13, 4),
        (signals.teeth, 140, 11, 131, 13, 0.4),
        (signals.stairs, 150, 11, 141, 14, 0.3),
    ],
)
def test_the_published_signals(signal, n, first, last, num_changes, sd):
    mean, is_change, its_sd = map(np.asarray, signal())
    from_one = np.flatnonzero(is_change) + 1
    assert (len(mean), from_one[0], from_one[-1], len(from_one)) == (n, first, last, num_changes)
    assert its_sd == pytest.approx(sd)
    np.testing.assert_array_equal(np.diff(mean) != 0, is_change[1:])


def test_random_steps_keep_their_promises():
    draw = partial(signals.steps, n=30, num_changes=4, min_size=5, min_jump=2.0, max_jump=2.5, sd=0.1)
    signal = jax.vmap(draw)(jax.random.split(KEY, 500))
    changes, jumps = np.array(metrics.locations(signal.is_change)), np.diff(signal.mean)
    np.testing.assert_array_equal(jumps != 0, signal.is_change[:, 1:])
    sizes = np.diff(changes, prepend=0, append=30)
    assert sizes.min(0).tolist() == [5] * 5
    assert 2 - 1e-5 < abs(jumps[jumps != 0]).min() < abs(jumps).max() < 2.5 + 1e-5
    assert np.sign(jumps).sum() == pytest.approx(0, abs=4 * 2000**0.5)
    assert np.std(signal.draw(KEY) - signal.mean) == pytest.approx(0.1, rel=0.03)


@pytest.mark.slow
def test_a_sweep_scores_as_a_loop_does():
    def trial(key):
        signal = signals.teeth()
        found = jaxcp.segment(signal.draw(key), penalty=1.5).is_change
        return {
            "f1": metrics.f1_score(signal.is_change, found),
            "cover": metrics.covering(signal.is_change, found),
        }

    samples = jaxcp.sweep(KEY, trial, {}, num_reps=20, keep=True, mesh=mesh_of(1)).samples
    looped = [trial(jax.random.fold_in(KEY, index)) for index in range(20)]
    for name, values in samples.items():
        np.testing.assert_allclose(values, [row[name] for row in looped], 1e-6)
