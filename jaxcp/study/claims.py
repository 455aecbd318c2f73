"""The study's 18 claims, each judged from the tables."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

from jaxcp.base.tables import Row
from jaxcp.study.experiments import THREE_NOISES, Tables, select

_NOT_JUDGED = "Not judged: needs --indpensim with a file of all channels."
_MOST_BEHIND = 0.015  # the power by which BIC may trail ROBIN


class Verdict(NamedTuple):
    """On one claim."""

    holds: bool
    evidence: str


_CLAIMS: list[tuple[str, str, Callable[[list[Row]], Verdict]]] = []


def judge_claims(tables: Tables) -> list[Row]:
    """`number`, `claim`, `holds` and `evidence`. `holds` is None where the table is absent."""
    judged = []
    if sensors := select(tables.get("screen", []), **{"class": "process sensor"}):
        tables = tables | {"process_sensors": sensors}
    for number, (claim, table, judge) in enumerate(_CLAIMS, 1):
        holds, evidence = judge(tables[table]) if table in tables else (None, _NOT_JUDGED)
        judged.append({"number": number, "claim": claim, "holds": holds, "evidence": evidence})
    return judged


def _claim(text: str, table: str) -> Callable[[Callable[[list[Row]], Verdict]], None]:
    return lambda judge: _CLAIMS.append((text, table, judge))


def _at(row: Row, metric: str, unit: str = "%") -> str:
    where = f"φ = {row['phi']}" if "phi" in row else row["noise"]
    return f"{100 * row[metric]:.1f} ± {100 * row[metric + '_se']:.1f}{unit} ({where}, n = {row['n']:,})"


def _lowest(rows: Sequence[Row], metric: str) -> Row:
    return min(rows, key=lambda row: row[metric])


def _highest(rows: Sequence[Row], metric: str) -> Row:
    return max(rows, key=lambda row: row[metric])


def _lead_exceeds(limit: float, gaps: Sequence[Row], metric: str = "power") -> Verdict:
    worst = _lowest(gaps, metric)
    is_close = abs(worst[metric] - limit) < 2 * worst[f"{metric}_se"]
    note = " That is within two standard errors of the limit." if is_close else ""
    evidence = f"BIC's smallest lead in {metric} is {_at(worst, metric, ' points')}.{note}"
    return Verdict(all(gap[metric] > limit for gap in gaps), evidence)


def _rates_within(low: float, high: float, rows: Sequence[Row], opening: str = "From") -> Verdict:
    evidence = f"{opening} {_at(_lowest(rows, 'fpr'), 'fpr')} to {_at(_highest(rows, 'fpr'), 'fpr')}."
    return Verdict(all(low <= row["fpr"] <= high for row in rows), evidence)


def _both(first: Verdict, second: Verdict) -> Verdict:
    return Verdict(first.holds and second.holds, f"{first.evidence} {second.evidence}")


@_claim(
    "Default ROBIN's false-positive rate moves by over 10 points with n, for some noise.", "false_positives"
)
def _(rows: list[Row]) -> Verdict:
    def spread(rates: list[Row]) -> float:
        return _highest(rates, "fpr")["fpr"] - _lowest(rates, "fpr")["fpr"]

    widest = max((select(rows, detector="robin", noise=noise) for noise in THREE_NOISES), key=spread)
    low, high = _lowest(widest, "fpr"), _highest(widest, "fpr")
    return Verdict(spread(widest) > 0.1, f"From {_at(high, 'fpr')} to {_at(low, 'fpr')}.")


@_claim("The permutation test's false-positive rate stays within 1–9%.", "false_positives")
def _(rows: list[Row]) -> Verdict:
    as_published = select(rows, detector="permutation_published_rule")
    return _both(
        _rates_within(0.01, 0.09, select(rows, detector="permutation")),
        _rates_within(0.01, 0.09, as_published, opening="Rejecting at p < α, as published: from"),
    )


@_claim("At a matched rate, BIC is never over 1.5 points behind ROBIN.", "matched_power_gaps")
def _(gaps: list[Row]) -> Verdict:
    return _lead_exceeds(-_MOST_BEHIND, gaps)


@_claim("Calibrated rates are within 1 point of 5%.", "matched_power")
def _(rows: list[Row]) -> Verdict:
    return _rates_within(0.04, 0.06, select(rows, detector=("bic", "robin")))


@_claim("Under t3, BIC is never over 1.5 points behind ROBIN up to n = 10,000.", "large_n_gaps")
def _(gaps: list[Row]) -> Verdict:
    return _lead_exceeds(-_MOST_BEHIND, gaps)


@_claim("BIC leads under t5 and contaminated noise.", "milder_tails_gaps")
def _(gaps: list[Row]) -> Verdict:
    return _lead_exceeds(0, gaps)


@_claim("For n ≤ 50, windowed BIC leads windowed ROBIN under all three noises.", "windowing_gaps")
def _(gaps: list[Row]) -> Verdict:
    short = [gap for gap in gaps if gap["n"] <= 50]
    return _both(_lead_exceeds(0, short, "power_anywhere"), _lead_exceeds(0, short))


@_claim(
    "For n ≥ 400, the mean absolute gap between windowed BIC and ROBIN is under 5 points.", "windowing_gaps"
)
def _(gaps: list[Row]) -> Verdict:
    anywhere, near = (
        100 * fmean(abs(g[m]) for g in gaps if g["n"] >= 400) for m in ("power_anywhere", "power")
    )
    return Verdict(max(anywhere, near) < 5, f"{anywhere:.1f} points in power_anywhere, {near:.1f} in power.")


@_claim("Averaged over the noises and n ≥ 200, windowing gives BIC over 5 points.", "windowing_gain")
def _(rows: list[Row]) -> Verdict:
    long = [row for row in select(rows, detector="bic") if row["n"] >= 200]
    mixed, near, anywhere = (
        100 * fmean(row[m] for row in long) for m in ("as_published", "power", "power_anywhere")
    )
    evidence = (
        f"{mixed:.1f} points as published. Like with like, "
        f"{near:.1f} in power and {anywhere:.1f} in power_anywhere."
    )
    return Verdict(min(mixed, near, anywhere) > 5, evidence)


@_claim(
    "At φ = 0.6 BIC, ROBIN and the permutation test all have over 30% false positives.", "autocorrelation"
)
def _(rows: list[Row]) -> Verdict:
    return _rates_within(0.3, 1, select(rows, phi=0.6, detector=("bic", "robin", "permutation")))


@_claim("At φ = 0.6 the permutation test's mean rate is over 20%.", "autocorrelation")
def _(rows: list[Row]) -> Verdict:
    rate = fmean(row["fpr"] for row in select(rows, phi=0.6, detector="permutation"))
    return Verdict(rate > 0.2, f"{rate:.1%}.")


@_claim("Under Gaussian thresholds, ROBIN's worst rate is over 3 times BIC's.", "gaussian_thresholds")
def _(rows: list[Row]) -> Verdict:
    bic, robin = (_highest(select(rows, detector=name), "fpr") for name in ("bic", "robin"))
    return Verdict(robin["fpr"] > 3 * bic["fpr"], f"ROBIN {_at(robin, 'fpr')}; BIC {_at(bic, 'fpr')}.")


@_claim("BIC, ROBIN and the permutation test fire on all six assays.", "assays")
def _(rows: list[Row]) -> Verdict:
    bic, robin = (sum(row[f"{name}_snr"] > 1 for row in rows) for name in ("bic", "robin"))
    shuffled = sum(row["p_value"] <= 0.05 for row in rows)
    evidence = f"BIC fires on {bic}, ROBIN on {robin}, the permutation test on {shuffled}."
    return Verdict(min(bic, robin, shuffled) == len(rows), evidence)


@_claim("NH3 is placed at 60 unrestricted, and at 90 windowed.", "assays")
def _(rows: list[Row]) -> Verdict:
    (row,) = select(rows, assay="NH3_offline")
    places = row["location"], row["windowed_location"]
    return Verdict(places == (60, 90), "At {} and {}.".format(*places))


@_claim("sd / mad orders the assays as ROBIN's SNR does.", "assays")
def _(rows: list[Row]) -> Verdict:
    ratio, snr = (
        " < ".join(r["assay"] for r in sorted(rows, key=lambda r: r[m])) for m in ("sd_over_mad", "robin_snr")
    )
    if ratio == snr:
        return Verdict(True, f"Both give {snr}.")
    return Verdict(False, f"sd / mad gives {ratio}; the SNR gives {snr}.")


@_claim("On every assay, BIC has the lower SNR.", "assays")
def _(rows: list[Row]) -> Verdict:
    closest = min(rows, key=lambda row: row["robin_snr"] - row["bic_snr"])
    evidence = "The smallest gap is on {assay}: BIC {bic_snr:.2f}, ROBIN {robin_snr:.2f}.".format(**closest)
    return Verdict(all(row["bic_snr"] < row["robin_snr"] for row in rows), evidence)


@_claim("At B = 99, some assay fires in between 5% and 95% of runs.", "permutation_flips")
def _(rows: list[Row]) -> Verdict:
    row = min(rows, key=lambda row: abs(row["fires"] - 0.5))
    fires, as_published = row["fires"], row["fires_by_published_rule"]
    evidence = f"{row['assay']} fires in {fires:.0%}; in {as_published:.0%} when rejecting at p < α."
    return Verdict(0.05 < row["fires"] < 0.95, evidence)


@_claim("BIC fires on under 75% of the process sensors.", "process_sensors")
def _(rows: list[Row]) -> Verdict:
    (row,) = select(rows, detector="bic")
    return Verdict(row["fires"] < 0.75, "On {fires:.0%} of {channels}.".format(**row))
