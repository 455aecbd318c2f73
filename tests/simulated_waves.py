"""Clean waves of several kinds, shared by the tests and the accuracy tables."""

import numpy as np
import polars as pl
import scipy.signal

KINDS = ("independent", "φ = 0.6", "φ = 0.8", "t3", "unequal sizes", "Pareto sizes")
PHI = {"φ = 0.6": 0.6, "φ = 0.8": 0.8}


def clean_waves(kind, count, num_geos, num_periods, seed=0):
    rng, shape = np.random.default_rng(seed), (count, num_geos, num_periods)
    noise = rng.standard_t(3, shape) / 3**0.5 if kind == "t3" else rng.standard_normal(shape)
    if kind in PHI:
        noise[..., 1:] *= (1 - PHI[kind] ** 2) ** 0.5
        noise = scipy.signal.lfilter([1], [1, -PHI[kind]], noise)
    quantile = rng.random((count, num_geos, 1))
    size = {"unequal sizes": 100**quantile, "Pareto sizes": 1 / (1 - quantile)}.get(kind, 1)
    return size * (20 + 2 * np.sin(np.arange(num_periods)) + noise)


def with_largest_shocked(waves, is_in_cell, share, onset):
    """Scale a cell's three largest geos from `onset` on, so that its total moves by `share`."""
    level = np.nanmean(waves, -1, keepdims=True) * is_in_cell[:, None]
    is_hit = level >= np.sort(level, -2)[..., [-3], :]
    change = share * level.sum(-2, keepdims=True) / (level * is_hit).sum(-2, keepdims=True)
    return waves * (1 + change * is_hit * (np.arange(waves.shape[-1]) >= onset))


def real_pre_period(data):
    """`[100 geos, 42 days]`, with NaN for absent rows."""
    table = pl.read_csv(data / "geo/salesandcost.csv", infer_schema_length=None).filter(
        pl.col("date") < "2015-02-16"
    )
    return table.sort("date").pivot("date", index="geo", values="sales").drop("geo").to_numpy()


def random_splits(panel, count, seed=0):
    return panel[np.random.default_rng(seed).permuted(np.tile(np.arange(len(panel)), (count, 1)), axis=1)]


def random_stretches(waves, length, seed=0):
    starts = np.random.default_rng(seed).integers(0, waves.shape[-1] - length + 1, (len(waves), 1, 1))
    return np.take_along_axis(waves, starts + np.arange(length), -1)
