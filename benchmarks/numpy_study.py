"""The ten experiments as a plain NumPy loop over series, at the published effort: the study's peer.

It is a careful loop. Gains are vectorised within a series, and detectors and windows share draws and
gains within an experiment.
"""

import itertools

import numpy as np
import scipy.signal

THREE = ("gaussian", "t3", "lognormal")


def gains(y):
    """The gains of splits 3 to n - 3, along the last axis."""
    n = y.shape[-1]
    t = np.arange(3, n - 2, dtype=y.dtype)
    sums = np.cumsum(y - y.mean(-1, keepdims=True), -1)[..., 2 : n - 3]
    return sums * sums * (n / (t * (n - t)))


class Study:
    """`share` scales every count of series; the time scales with it."""

    def __init__(self, share):
        self.share = share
        self.rng = np.random.default_rng(0)

    def draw(self, noise, n):
        if noise in ("t3", "t5"):
            df = int(noise[1])
            return self.rng.standard_t(df, n) * np.sqrt((df - 2) / df)
        z = self.rng.standard_normal(n)
        if noise == "lognormal":
            return np.expm1(z / 2 - 0.125) / np.sqrt(np.expm1(0.25))
        if noise == "contaminated":
            return z * np.where(self.rng.random(n) < 0.05, 3, 1) / np.sqrt(1.4)
        if isinstance(noise, float):
            z[1:] *= np.sqrt(1 - noise**2)
            return scipy.signal.lfilter([1], [1, -noise], z)
        return z

    def series(self, noise, n, count, shift=0.0):
        for _ in range(max(1, round(count * self.share))):
            y = self.draw(noise, n)
            y[-15:] += shift
            yield y

    def scan(self, noise, n, count, shift=0.0, windows=(None,), robust=True):
        """`[series, window, (location, BIC's statistic, ROBIN's)]`."""
        found = []
        for y in self.series(noise, n, count, shift):
            gain = gains(y)
            scales = y.var(ddof=1), (1.4826 * np.median(np.abs(y - np.median(y)))) ** 2 if robust else 1.0
            firsts = (0 if window is None else max(0, n - window) for window in windows)
            best = [first + gain[first:].argmax() for first in firsts]
            found.append([(t + 3, gain[t] / scales[0], gain[t] / scales[1]) for t in best])
        return np.array(found)

    def power(self, noise, n, seeds, scored=400, nulls=2000, fresh=True, **options):
        thresholds = np.quantile(self.scan(noise, n, seeds * nulls, **options)[..., 1:], 0.95, axis=0)
        if fresh:
            np.mean(self.scan(noise, n, seeds * scored, **options)[..., 1:] > thresholds, axis=0)
        shifted = self.scan(noise, n, seeds * scored, 1.0, **options)
        return np.mean((shifted[..., 1:] > thresholds) & (abs(shifted[..., :1] - (n - 15)) <= 8), axis=0)

    def permutation_rate(self, noise, n, count, shift=0.0):
        fired = []
        for y in self.series(noise, n, count, shift):
            observed = gains(y).max()
            fired.append(sum(gains(self.rng.permutation(y)).max() >= observed for _ in range(99)) < 5)
        return np.mean(fired)

    def run(self):
        """Run everything, and return the matched power as `(noise, n) -> [BIC, ROBIN]`."""
        product, main = itertools.product, (50, 200, 1000)
        for noise, n in product(THREE, (25, 30, 40, 50, 75, 100, 150, 200, 300, 400, 600, 800, 1000)):
            self.scan(noise, n, 200)
            self.permutation_rate(noise, n, 200)
        matched = {(noise, n): self.power(noise, n, 30)[0] for noise, n in product(THREE, main)}
        for n in (2000, 5000, 10_000):
            self.power("t3", n, 10, 200)
        self.power("t3", 200, 1, 4000, 4000, fresh=False)
        for noise, n in product(("t5", "contaminated"), main):
            self.power(noise, n, 15)
        for noise, n in product(THREE, (50, 1000)):
            self.permutation_rate(noise, n, 15 * 200, 1.0)
        for noise, n in product(THREE, (25, 50, 100, 200, 400, 1000)):
            self.power(noise, n, 15, windows=(20, None))
        for noise, n in product(THREE, (100, 1000)):
            self.power(
                noise, n, 5, 200, 500, fresh=False, windows=(10, 15, 20, 30, 50, 75, 100), robust=False
            )
        for phi, n in product((0.0, 0.15, 0.3, 0.45, 0.6), (200, 1000)):
            self.scan(phi, n, 4000)
            self.permutation_rate(phi, n, 4000)
        for noise, n in product(THREE, main):
            self.scan(noise, n, 800)
        return matched
