import json
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxcp
from jaxcp import topology
from tests.helpers import reference


def hashed(var, split):
    return jaxcp.combine_lanes(*jaxcp.topology_hash_lanes(var, split))


def by_the_manual(var, split):
    """The definition in docs/trees.md, in plain integers."""
    word, golden = 2**32, 0x9E3779B9

    def fold(x, shift):
        return x % word ^ (x % word >> shift)

    def scramble(x):
        return fold(fold(fold(x, 16) * 0x85EBCA6B, 13) * 0xC2B2AE35, 16)

    lanes = [0, 0]
    for k, (v, s) in enumerate(zip(var, split)):
        for half in (0, 1) if s else ():
            w = (v >> 16 * half & 0xFFFF) << 16 | (s >> 16 * half & 0xFFFF)
            keys = [scramble((6 * k + 3 * half + i) * golden) | 1 for i in (1, 2, 3)]
            lanes = [
                total + fold(fold(fold(w, 15) * keys[0], 16) * key, 15) for total, key in zip(lanes, keys[1:])
            ]
    mixed = scramble(lanes[0] + golden)
    high = scramble(lanes[1] % word ^ mixed)
    return high << 32 | scramble(mixed + high)


def test_stored_hashes_do_not_change():
    for case in json.loads((Path(__file__).parent / "stored/hash_vectors.json").read_text()):
        assert (
            hashed(case["var"], case["split"])
            == by_the_manual(case["var"], case["split"])
            == int(case["hash"], 16)
        )


def test_dtype_padding_stale_variables_and_batching_do_not_matter():
    rng = np.random.default_rng(0)
    var, split = rng.integers(0, 100, (3, 5, 16)), rng.integers(0, 3, (3, 5, 16)) * 60
    expected = hashed(var, split)
    assert expected[2, 4] == by_the_manual(var[2, 4].tolist(), split[2, 4].tolist())
    for dtype in ("uint8", "int8", "uint16", "int16", "int32", "uint32", "uint64"):
        np.testing.assert_array_equal(hashed(var.astype(dtype), split.astype(dtype)), expected)
    pad = ((0, 0), (0, 0), (0, 48))
    np.testing.assert_array_equal(
        hashed(np.pad(np.where(split, var, -(2**40)), pad, constant_values=7), np.pad(split, pad)), expected
    )
    np.testing.assert_array_equal(
        jaxcp.combine_lanes(*jax.jit(jax.vmap(jaxcp.topology_hash_lanes))(var, split)), expected
    )
    with jax.enable_x64():
        np.testing.assert_array_equal(hashed(jax.numpy.asarray(var), split), expected)
    assert jax.export.export(jax.jit(jaxcp.topology_hash_lanes), platforms=["cuda"])(
        var, split
    ).platforms == ("cuda",)


def structured_trees():
    """Four disjoint families of 2.5 million distinct trees, in blocks."""
    index = np.arange(2_500_000)
    base = np.stack([np.arange(32) * 37 + 256, np.arange(32) * 11 + 300]).astype("uint16")[:, None]
    for family in range(4):
        for part in np.split(index, 10):
            var, split = trees = np.repeat(base, len(part), 1)
            split[:, 0] = family + 1
            rows = np.arange(len(part))
            if family == 0:  # one field edited
                trees[part % 2, rows, 1 + part // 2 % 31] += (1 + part // 62).astype("uint16")
            elif family == 1:  # only high bits differ, at four nodes
                for node in range(4):
                    var[:, 1 + node] = (part >> 6 * node & 63) << 10
            else:  # every pattern of swapped neighbours, Thue-Morse among them; or of two rules
                for node in range(22 if family == 3 else 15):
                    chosen = part >> node & 1 == 1
                    if family == 3:
                        split[chosen, 1 + node] += 256
                    else:
                        pair = [2 * node + 2, 2 * node + 3]
                        trees[:, :, pair] = np.where(
                            chosen[:, None], trees[:, :, pair[::-1]], trees[:, :, pair]
                        )
                split[:, 1] += (part >> 15).astype("uint16") * (family == 2)
            yield var, split


def collisions(values):
    ordered = np.sort(values)
    return np.count_nonzero(ordered[1:] == ordered[:-1])


@pytest.mark.slow
def test_ten_million_structured_trees_collide_only_by_chance():
    low, high = (
        np.concatenate(lane) for lane in zip(*(jaxcp.topology_hash_lanes(*t) for t in structured_trees()))
    )
    assert collisions(jaxcp.combine_lanes(low, high)) == 0
    for lane in (low, high, low >> 16 | high << 16):
        for part in (lane, *np.split(lane, 4)):
            by_chance = len(part) ** 2 / 2**33
            assert collisions(part) == pytest.approx(by_chance, abs=4 * by_chance**0.5)


@jax.jit
def tracked(tracker, *arrays):
    """Arrays are `[chains, iterations, trees, ...]`."""
    by_iteration = [array.swapaxes(0, 1) for array in arrays]
    start = tracker.init(by_iteration[0][0], by_iteration[1][0])
    return jax.lax.scan(lambda state, step: tracker.step(state, *step), start, by_iteration)[0]


def test_the_bartz_trace_from_history_and_tracker(data):
    trace, expected = np.load(data / "bart/bartz_trace.npz"), reference("bartz_trace.json")
    arrays = [trace[name] for name in ("var_tree", "split_tree", "move_type", "accepted")]
    for burnin in (100, 0):
        history = jaxcp.TopologyHistory(
            hashed(*arrays[:2]), *arrays[2:], trace["internal_node_count"], burnin, trace["num_trees_mu"]
        )
        state = tracked(topology.tracker(burnin_iters=burnin, num_trees_mu=15), *arrays)
        for source in (history, state):
            if burnin:
                assert jaxcp.compute_topology_metrics(source) == pytest.approx(expected["metrics"], rel=1e-12)
            else:
                assert (
                    jaxcp.topology_report(source).num_structures
                    == expected["distinct_structures_in_whole_trace"]
                )
        assert jaxcp.topology_report(history).to_dict() == jaxcp.topology_report(state).to_dict()


def stumps(splits):
    """Trees of one rule, whose cut points are `[chains, iterations, trees]`."""
    split = np.asarray(splits)[..., None] * np.array([0, 1])
    return np.zeros_like(split), split


def test_stuck_trees_overlap_and_an_empty_forest(tmp_path):
    moving = np.arange(1, 11)
    trees = stumps(np.stack([np.stack([moving, moving * 0 + 1], 1), np.stack([moving + 5, moving + 5], 1)]))
    report = jaxcp.topology_report(tracked(topology.tracker(), *trees))
    assert report.stuck == [(0, 1)]
    assert report.chain_overlap == [[1, 5 / 15], [5 / 15, 1]]
    assert np.isnan(
        [report.metrics["topology.tau.mean_run_length"], report.metrics["topology.grow_proposal_count"]]
    ).all()
    assert report.metrics["topology.tau.grow_proposal_count"] == 0
    assert "tree 1 of chain 0" in str(report)
    assert len(report.to_frame()) == 4
    json.dumps(report.to_dict(), allow_nan=False)
    assert len(report.plot(tmp_path / "trees.png").axes) == 3


def test_beyond_its_capacity_the_tracker_gives_a_marked_estimate():
    splits = 1 + np.arange(3000)[None, :, None] % np.array([64, 1000] * 20) + 1000 * np.arange(40)
    state = tracked(topology.tracker(capacity=64), *stumps(splits))
    report = jaxcp.topology_report(state)
    distinct = np.array([row["distinct"] for row in report.trees])
    assert (distinct[::2] == 64).all()
    assert distinct[1::2].mean() == pytest.approx(1000, rel=0.1)
    assert state.tally.overflowed[0].tolist() == [False, True] * 20
    assert isinstance(report.metrics["topology.n_distinct_per_chain_tree_median"], topology.Estimate)
    assert not report.is_exact
    assert report.num_structures == pytest.approx(20 * 1064, rel=0.1)


def test_wrong_input():
    ones = np.ones((1, 4, 2), int)
    for arguments, cause in (
        ((ones, ones, ones[:, 1:], ones, 0, 1), "accepted must have the shape"),
        ((ones, ones, ones, ones, 4, 1), "burnin_iters must leave"),
        ((ones, ones, ones, ones, 0, 3), "num_trees_mu must be"),
        ((ones * 1.0, ones, ones, ones, 0, 1), "hashes must be integers"),
    ):
        with pytest.raises(ValueError, match=cause):
            jaxcp.TopologyHistory(*arguments)
    for trees, cause in (
        ((ones, ones[0]), "var_tree must have"),
        ((ones, ones / 2), "split_tree must be"),
        ((ones, ones << 32), "32 bits"),
    ):
        with pytest.raises(ValueError, match=cause):
            jaxcp.topology_hash_lanes(*trees)
    with pytest.raises(ValueError, match="burnin_iters must leave"):
        jaxcp.compute_topology_metrics(tracked(topology.tracker(burnin_iters=4), *stumps(ones)))


@pytest.mark.slow
def test_a_fitted_bartz_model():
    bartz = pytest.importorskip("bartz")
    rng = np.random.default_rng(0)
    x = rng.random((2, 100), "float32")
    y = x[0] + 0.1 * rng.standard_normal(100, "float32")
    options = {
        "num_trees": 8,
        "n_save": 40,
        "n_burn": 20,
        "num_chains": 2,
        "printevery": None,
        "num_chain_devices": None,
    }
    model = bartz.Bart(x, y, **options)
    report, trace = jaxcp.topology_report(model), model._main_trace
    rules = np.concatenate([np.where(trace.split_tree, trace.var_tree, 0), trace.split_tree], -1)
    assert report.num_structures == len(np.unique(rules.reshape(2 * 40 * 8, -1), axis=0))
    assert report.metrics["topology.grow_accepted_count"] == trace.grow_acc_count[:, 1:].sum()
    assert report.to_dict()["metrics"]["topology.grow_proposal_count"] is None
    assert np.isnan(
        jaxcp.topology_report(bartz.Bart(x, y, n_skip=3, **options)).metrics["topology.grow_accepted_count"]
    )
