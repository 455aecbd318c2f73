"""Clean waves of several kinds, shared by the tests and the accuracy tables."""

import numpy as np
import polars as pl
import scipy.signal

KINDS = ("independent", "φ = 0.6", "t3", "unequal sizes")


def clean_waves(kind, count, num_geos, num_periods, seed=0):
    rng, shape = np.random.default_rng(seed), (count, num_geos, num_periods)
    noise = rng.standard_t(3, shape) / 3**0.5 if kind == "t3" else rng.standard_normal(shape)
    if kind == "φ = 0.6":
        noise[..., 1:] *= 0.8
        noise = scipy.signal.lfilter([1], [1, -0.6], noise)
    size = 100 ** rng.random((count, num_geos, 1)) if kind == "unequal sizes" else 1
    return size * (20 + 2 * np.sin(np.arange(num_periods)) + noise)


def real_pre_period(data):
    """`[100 geos, 42 days]`, with NaN for absent rows."""
    table = pl.read_csv(data / "geo/salesandcost.csv", infer_schema_length=None).filter(
        pl.col("date") < "2015-02-16"
    )
    return table.sort("date").pivot("date", index="geo", values="sales").drop("geo").to_numpy()


def random_splits(panel, count, seed=0):
    return panel[np.random.default_rng(seed).permuted(np.tile(np.arange(len(panel)), (count, 1)), axis=1)]
