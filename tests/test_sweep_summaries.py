"""Sweeps of arrays and quantiles, their grids, and their plots."""

import json
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxcp
from jaxcp.simulation import quantiles
from tests.helpers import KEY, mesh_of

sweep = partial(jaxcp.sweep, KEY, mesh=mesh_of(1), progress=False)
LEVELS = [0, 0.001, 0.025, 0.5, 0.9, 0.999, 1]


def walk(key, n, drift=0.0):
    path = (jax.random.normal(key, (n,)) + drift).cumsum()
    return {"path": jnp.where(path > 2, jnp.nan, path), "end": path[-1], "valid": path[0] > -1}


def test_arrays_are_summed_up_entry_by_entry():
    result = sweep(walk, {"n": [2, 3]}, num_reps=500, quantiles=[0.1, 0.975], keep=True)
    assert result.samples["path"].shape == (2, 500, 3)
    rows = [row for row in result.rows if row["metric"] == "path"]
    assert [(row["n"], row["index"]) for row in rows] == [(2, 0), (2, 1), (3, 0), (3, 1), (3, 2)]
    for row in rows:
        values = result.samples["path"][row["n"] - 2, :, row["index"]]
        values = values[values == values]
        expected = values.mean(), stats.sem(values), 500 - len(values), *np.quantile(values, [0.1, 0.975])
        assert [row[name] for name in ("mean", "std_error", "num_invalid", "q10", "q97.5")] == pytest.approx(
            expected
        )
    json.dumps(result.to_dict(), allow_nan=False)


def sketched(values, num_chunks):
    totals = {}
    for chunk in np.array_split(values, num_chunks):
        quantiles.absorb(totals, "x", chunk)
    (found,) = quantiles.estimates(totals, "x", LEVELS)
    assert sum(array.nbytes for array in totals.values()) < 200_000
    return found


DRAWS = {
    "normal": lambda rng, n: rng.standard_normal(n),
    "far from zero": lambda rng, n: 1e9 + rng.standard_normal(n),
    "heavy tails": lambda rng, n: rng.standard_cauchy(n),
    "sixty decades": lambda rng, n: 10 ** rng.uniform(-30, 30, n),
    "near one": lambda rng, n: 1 - rng.exponential(1e-4, n),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_sketch_is_close_in_rank_and_ignores_the_order(name):
    values = DRAWS[name](np.random.default_rng(0), 200_000)
    found = sketched(values, 100)
    np.testing.assert_allclose((values[:, None] <= found).mean(0), LEVELS, atol=2e-4)
    np.testing.assert_array_equal(sketched(np.sort(values), 7), found)


def test_few_distinct_values_give_exact_quantiles():
    counts = np.random.default_rng(0).poisson(30, 100_000) - 30.0
    np.testing.assert_allclose(sketched(counts, 50), np.quantile(counts, LEVELS))
    assert sketched(np.array([1, 2, np.nan, 3, np.inf, np.inf]), 2)[3:].tolist() == [3, *[np.inf] * 3]
    assert np.isnan(sketched(np.full(5, np.nan), 1)).all()


@pytest.mark.slow
def test_quantiles_and_arrays_resume(tmp_path):
    run = partial(sweep, walk, {"n": [2]}, quantiles=[0.3], chunk_size=1000)
    path = tmp_path / "run.npz"
    run(num_reps=15_001, checkpoint=path)
    assert run(num_reps=30_000, checkpoint=path).rows == [*map(pytest.approx, run(num_reps=30_000).rows)]
    assert [row.get("index") for row in jaxcp.read_checkpoint(path).rows] == [None, 0, 1, None]
    with pytest.raises(ValueError, match="different quantiles"):
        run(num_reps=30_000, checkpoint=path, quantiles=())


def test_named_values_and_lists_of_cells():
    crossed = sweep(walk, {"n": [2], "drift": {"flat": 0.0, "down": -1.0}}, num_reps=500)
    listed = sweep(walk, [{"n": 2}, {"n": 2, "drift": -1.0}], num_reps=500, keep=True)
    assert [row["drift"] for row in crossed.rows[::4]] == ["flat", "down"]
    assert [row["drift"] for row in listed.rows[::4]] == [None, -1]
    assert [row["mean"] for row in listed.rows] == pytest.approx([row["mean"] for row in crossed.rows])
    assert listed.samples["end"].shape == (2, 500)


def test_plots(tmp_path):
    result = sweep(walk, {"n": [2], "drift": [0.0, -1.0, 1.0]}, num_reps=500)
    means = [row["mean"] for row in result.rows]
    (ends,) = result.plot(tmp_path / "a.png", metrics="end").axes
    assert ends.lines[0].get_xydata().tolist() == [[-1, means[4]], [0, means[0]], [1, means[8]]]
    figure = result.plot(tmp_path / "b.svg")
    assert [axes.get_ylabel() for axes in figure.axes] == ["end", "path"]
    assert figure.axes[1].lines[0].get_ydata().tolist() == means[1:3]
    with pytest.raises(ValueError, match="x must be"):
        result.plot(x="size")
