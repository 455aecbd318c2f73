"""The ten experiments, each with at least the published number of series behind every figure."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jaxcp import noise
from jaxcp.base.tables import Cell, Row
from jaxcp.scales import MAD_TO_SD, mad, sd
from jaxcp.simulation.comparison import Comparison, compare
from jaxcp.simulation.detectors import Detector, Uncalibrated, uncalibrated
from jaxcp.simulation.sweep import sweep
from jaxcp.single.bootstrap import bootstrap_test
from jaxcp.single.permutation import permutation_test
from jaxcp.single.significance import Significance
from jaxcp.single.thresholded import Detection, bic, robin

WINDOW = 20
THREE_NOISES = {"gaussian": noise.gaussian(), "t3": noise.student_t(3), "lognormal": noise.lognormal(0.5)}
MAIN_LENGTHS = (50, 200, 1000)
_T3 = {"t3": THREE_NOISES["t3"]}
_T3_MAD_CONSTANT = 2.264  # makes the MAD unbiased for the sd under t3
_BOOTSTRAP = functools.partial(bootstrap_test, num_resamples=19)  # the fewest that give a level of 5%
_QUICK_SHARE = 0.25
_FEWEST_QUICK_REPS = 1000

Tables = dict[str, list[Row]]
Detectors = Mapping[str, Detector | Uncalibrated]

# A cold study is mostly compilation. So lengths are padded to two widths, and options are floats in
# `Partial`s, which are traced: most experiments then run the same few programs.
_WIDTHS = (200, 1000)


def _robin(y: Array, *, window: int | None, mad_constant: Array) -> Detection:
    factor = (mad_constant / MAD_TO_SD) ** 2
    found = robin(y, k=2 * factor, window=window)
    return found._replace(statistic=found.statistic / factor)


def _four(mad_constant: float = MAD_TO_SD) -> dict[str, Detector]:
    return {
        "bic": bic,
        "robin": Partial(_robin, window=None, mad_constant=mad_constant),
        "windowed_bic": Partial(bic, window=WINDOW),
        "windowed_robin": Partial(_robin, window=WINDOW, mad_constant=mad_constant),
    }


def _permutation(key: Array, y: Array, *, alpha: Array) -> Significance:
    return permutation_test(key, y, num_permutations=99, alpha=alpha)


def _permutation_divided_by_sd(key: Array, y: Array) -> Significance:
    return permutation_test(key, y / jnp.nanstd(y), num_permutations=99)


def _permutation_tests() -> Detectors:
    # At B = 99, p < 0.05 is p <= 0.04.
    levels = {"permutation": 0.05, "permutation_published_rule": 0.04}
    return {name: uncalibrated(Partial(_permutation, alpha=level)) for name, level in levels.items()}


def _at_defaults(detectors: Mapping[str, Detector]) -> Detectors:
    return {name: uncalibrated(detector) for name, detector in detectors.items()}


def _contaminated_by_own_sd(key: Array, shape: tuple[int, ...], *, n: Array) -> Array:
    draws = noise.contaminated()(key, shape)
    return draws / jnp.std(draws, axis=-1, keepdims=True, where=jnp.arange(shape[-1]) < n)


def _scale_errors(key: Array, size: int) -> dict[str, Array]:
    y = noise.student_t(3)(key, (size, 200))
    estimates = {"sd": sd(y), "mad": mad(y)}
    return estimates | {f"{name} squared error": (value - 1) ** 2 for name, value in estimates.items()}


def select(rows: Sequence[Row], **wanted: Cell) -> list[Row]:
    """The rows whose fields equal the given values, or are among those of a tuple."""
    choices = {name: value if isinstance(value, tuple) else (value,) for name, value in wanted.items()}
    return [row for row in rows if all(row[name] in values for name, values in choices.items())]


def _plain(rows: Sequence[Row]) -> list[Row]:
    return select(rows, detector=("bic", "robin"))


def _gaps(result: Comparison, prefix: str = "") -> list[Row]:
    return select(result.differences, detector=f"{prefix}bic", baseline=f"{prefix}robin")


def _rates_only(rows: Sequence[Row]) -> list[Row]:
    return [{name: value for name, value in row.items() if not name.startswith("power")} for row in rows]


@dataclasses.dataclass
class Experiments:
    """Each public method runs one experiment and returns its tables."""

    key: Array
    quick: bool

    def _compare(
        self,
        detectors: Detectors,
        noises: Mapping[Cell, noise.Noise],
        lengths: Sequence[int],
        reps: int,
        nulls: int = 0,
        **options: Cell,
    ) -> Comparison:
        if self.quick:
            reps = max(min(reps, _FEWEST_QUICK_REPS), math.ceil(reps * 2 * _QUICK_SHARE))
            nulls = math.ceil(nulls * _QUICK_SHARE)
        return compare(
            self.key,
            detectors,
            noises,
            lengths,
            num_reps=reps,
            num_nulls=nulls or None,
            pad_to=_WIDTHS,
            progress=False,
            **options,
        )

    @functools.cached_property
    def _main(self) -> Comparison:
        return self._compare(_four(), THREE_NOISES, MAIN_LENGTHS, reps=12_000, nulls=60_000)

    def gaussian_thresholds(self, n: int) -> dict[str, float]:
        """The four calibrated detectors' 5% thresholds under Gaussian noise."""
        result = self._compare(
            _four(), {"gaussian": noise.gaussian()}, [n], reps=1, nulls=200_000, shift=None
        )
        return {row["detector"]: row["threshold"] for row in result.rows}

    def false_positives(self) -> Tables:
        lengths = (25, 30, 40, 50, 75, 100, 150, 200, 300, 400, 600, 800, 1000)
        formulas = self._compare(_at_defaults(_four()), THREE_NOISES, lengths, reps=1000, shift=None)
        shuffled = self._compare(_permutation_tests(), THREE_NOISES, lengths, reps=1000, shift=None)
        return {"false_positives": _rates_only(_plain(formulas.rows) + shuffled.rows)}

    def matched_power(self) -> Tables:
        return {"matched_power": self._main.rows, "matched_power_gaps": _gaps(self._main)}

    def large_n(self) -> Tables:
        reps, nulls = (1000, 8000) if self.quick else (2000, 20_000)
        result = self._compare({"bic": bic, "robin": robin}, _T3, (2000, 5000, 10_000), reps, nulls)
        return {"large_n": result.rows, "large_n_gaps": _gaps(result)}

    def mechanism(self) -> Tables:
        errors = sweep(self.key, _scale_errors, {}, num_reps=4096, batched=True, progress=False)
        means = {row["metric"]: row for row in errors.rows}
        scales = [
            {
                "estimator": name,
                "mean": means[name]["mean"],
                "spread": means[name]["std_error"] * math.sqrt(means[name]["num_valid"]),
                "mean_squared_error": means[f"{name} squared error"]["mean"],
                "mean_squared_error_se": means[f"{name} squared error"]["std_error"],
            }
            for name in ("sd", "mad")
        ]
        tails = [
            {
                "quantile": 1 - alpha,
                "detector": row["detector"],
                "value": row["threshold"],
                "value_se": row["threshold_se"],
            }
            for alpha in (0.5, 0.1, 0.05, 0.01)
            for row in _plain(
                self._compare(_four(), _T3, [200], reps=1, nulls=8000, alpha=alpha, shift=None).rows
            )
        ]
        constants = []
        for kind, constant in itertools.product(("calibrated", "formula"), (MAD_TO_SD, _T3_MAD_CONSTANT)):
            detectors = _four(constant) if kind == "calibrated" else _at_defaults(_four(constant))
            result = self._compare(detectors, _T3, [200], reps=4000, nulls=8000)
            for row in select(result.rows, detector="robin"):
                constants.append({"mad_constant": constant, "thresholds": kind, **row})
        return {"scale_errors": scales, "null_tails": tails, "mad_constant": constants}

    def milder_tails(self) -> Tables:
        noises = {"t5": noise.student_t(5), "contaminated": noise.contaminated()}
        results = [self._compare(_four(), noises, MAIN_LENGTHS, reps=12_000, nulls=30_000)]
        for n in MAIN_LENGTHS:
            as_published = {"contaminated_own_sd": Partial(_contaminated_by_own_sd, n=float(n))}
            results.append(self._compare(_four(), as_published, [n], reps=6000, nulls=30_000))
        return {
            "milder_tails": [row for result in results for row in result.rows],
            "milder_tails_gaps": [row for result in results for row in _gaps(result)],
        }

    def permutation_power(self) -> Tables:
        rows = self._compare(_permutation_tests(), THREE_NOISES, (50, 1000), reps=3000).rows
        divided = {"permutation_divided_by_sd": uncalibrated(_permutation_divided_by_sd)}
        rows += self._compare(divided, THREE_NOISES, [50], reps=3000).rows
        rows += select(self._main.rows, detector="bic", n=(50, 1000))
        return {"permutation_power": _by_cell(rows)}

    def windowing(self) -> Tables:
        results = self._main, self._compare(_four(), THREE_NOISES, (25, 100, 400), reps=6000, nulls=30_000)
        gains = (
            select(r.differences, detector=name, baseline=f"windowed_{name}")
            for r in results
            for name in ("bic", "robin")
        )
        rows = _by_cell([row for result in results for row in result.rows])
        return {
            "windowing": rows,
            "windowing_gaps": _by_cell([row for result in results for row in _gaps(result, "windowed_")]),
            "windowing_gain": _by_cell([_windowing_gain(rows, pair) for pairs in gains for pair in pairs]),
        }

    def window_size(self) -> Tables:
        rows = [
            {"window": window, **row}
            for window in (10, 15, 20, 30, 50, 75, 100)
            for row in self._compare(
                {"windowed_bic": Partial(bic, window=float(window))},
                THREE_NOISES,
                (100, 1000),
                reps=1000,
                nulls=2500,
            ).rows
        ]
        return {"window_size": _by_cell(rows)}

    def autocorrelation(self) -> Tables:
        noises = {phi: noise.ar1(phi) for phi in (0.0, 0.15, 0.3, 0.45, 0.6)}
        run = functools.partial(self._compare, noises=noises, lengths=(200, 1000), reps=4000, shift=None)
        rows = (
            _plain(run(_four(), nulls=20_000, null_noise=noise.gaussian()).rows)
            + run(_permutation_tests()).rows
        )
        rows += run({"bootstrap": uncalibrated(_BOOTSTRAP)}, reps=2000).rows
        return {"autocorrelation": [{"phi": row.pop("noise"), **row} for row in _rates_only(rows)]}

    def gaussian_thresholds_elsewhere(self) -> Tables:
        result = self._compare(
            _four(),
            THREE_NOISES,
            MAIN_LENGTHS,
            reps=2000,
            nulls=20_000,
            null_noise=noise.gaussian(),
            shift=None,
        )
        return {"gaussian_thresholds": _rates_only(_plain(result.rows))}


def _by_cell(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: (list(THREE_NOISES).index(row["noise"]), row["n"]))


def _windowing_gain(rows: list[Row], pair: Row) -> Row:
    """What a window adds to a detector: scored as published, and like with like in both ways."""
    cell = {"noise": pair["noise"], "n": pair["n"]}
    (plain,), (windowed,) = (select(rows, **cell, detector=pair[role]) for role in ("detector", "baseline"))
    gain = {**cell, "detector": pair["detector"], "as_published": windowed["power_anywhere"] - plain["power"]}
    for metric in ("power", "power_anywhere"):
        gain |= {metric: -pair[metric], f"{metric}_se": pair[f"{metric}_se"]}
    return gain


EXPERIMENTS: dict[str, Callable[[Experiments], Tables]] = {
    "false positives at default settings": Experiments.false_positives,
    "matched power": Experiments.matched_power,
    "large n": Experiments.large_n,
    "mechanism": Experiments.mechanism,
    "milder tails": Experiments.milder_tails,
    "permutation power": Experiments.permutation_power,
    "windowed against unrestricted": Experiments.windowing,
    "window size": Experiments.window_size,
    "autocorrelation": Experiments.autocorrelation,
    "Gaussian thresholds on other noises": Experiments.gaussian_thresholds_elsewhere,
}
