"""What `topology_report` returns, and how it reads."""

import dataclasses
import itertools
import math
from typing import TYPE_CHECKING

import numpy as np

from jaxcp.base.tables import Row, format_table
from jaxcp.facade.report import Report

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TREE_COLUMNS = ["chain", "tree", "distinct", "transitions", "longest_run", "stuck", "forest"]
_MOST_LISTED = 6
_METRICS_A_FOREST = 10  # those of all trees come first


@dataclasses.dataclass(frozen=True, repr=False)
class TopologyReport(Report):
    """Mixing after the burn-in."""

    verdict: str
    """`"good"`, `"poor"`, or `"inconclusive"` where the source holds too little to tell."""
    reason: str
    """The figures behind the verdict, with their limits."""
    advice: str
    """What to do next."""
    metrics: dict[str, float]
    """The 30 of `compute_topology_metrics`. NaN is unknown, or the mean of nothing."""
    stuck: list[tuple[int, int]]
    """The chain and index of each tree that kept one structure for `stuck_share` of the iterations.
    The index runs over mu's trees and then tau's; the tree's row in `trees` names its forest."""
    chain_overlap: list[list[float]]
    """For each pair of chains, the share of the structures visited by either that both visited."""
    num_structures: float
    """Distinct structures over all chains and trees."""
    is_exact: bool
    """False if a tracker's capacity was exceeded; counts of structures and the overlap are then estimates."""
    num_iterations: int
    trees: list[Row]
    """For each `chain` and `tree`: `distinct`, `transitions`, `longest_run`, `stuck`, and `forest` (mu or tau)."""

    def _summary(self) -> str:
        chains = len(self.chain_overlap)
        lines = [
            f"{self._headline()}. {self.reason}",
            self.advice,
            "",
            f"{chains} chain(s) of {len(self.trees) // max(chains, 1)} trees and "
            f"{self.num_iterations:,} iterations visited {self.num_structures!r} structures.",
            *self._stuck_lines(),
        ]
        if pairs := [self.chain_overlap[a][b] for a, b in itertools.combinations(range(chains), 2)]:
            lines.append(f"Two chains share {np.mean(pairs):.1%} of their structures on average.")
        if not self.is_exact:
            lines.append(
                "The tracker's capacity was exceeded, so counts of structures and the overlap are estimates."
            )
        return "\n".join([*lines, "", format_table(self._metric_rows())])

    def _metric_rows(self) -> list[Row]:
        has_both = all(
            not math.isnan(self.metrics[f"topology.{forest}.mean_run_length"]) for forest in ("mu", "tau")
        )
        forests = {"all": "", "mu": "mu.", "tau": "tau."} if has_both else {"all": ""}
        rows = []
        for key in list(self.metrics)[:_METRICS_A_FOREST]:
            name = key.removeprefix("topology.")
            row = {"metric": name}
            for forest, prefix in forests.items():
                row[forest] = _shown(self.metrics[f"topology.{prefix}{name}"])
            rows.append(row)
        return rows

    def _headline(self) -> str:
        if self.verdict == "inconclusive":
            return "Mixing is inconclusive"
        return f"{self.verdict.capitalize()} mixing"

    def _stuck_lines(self) -> list[str]:
        lines = []
        for forest in ("mu", "tau"):
            stuck = [row for row in self.trees if row["stuck"] and row["forest"] == forest]
            named = [f"tree {row['tree']} of chain {row['chain']}" for row in stuck[:_MOST_LISTED]]
            if len(stuck) > _MOST_LISTED:
                named.append("…")
            if stuck:
                lines.append(f"Stuck in {forest}: {len(stuck)} ({', '.join(named)}).")
        if lines:
            return lines
        if self.verdict == "poor":
            return ["No tree is stuck in one structure, but that is not enough."]
        return ["No tree is stuck."]

    def _table(self) -> tuple[list[Row], list[str]]:
        return self.trees, TREE_COLUMNS

    def _draw(self, figure: "Figure") -> None:
        from jaxcp.facade.plots.trees import draw_mixing

        draw_mixing(figure, self, self._headline())


def _shown(value: float) -> str:
    if math.isnan(value):
        return "unknown"
    # Counts are shown in full, and an `Estimate` marks itself.
    return f"{value:.4g}" if type(value) is float else repr(value)
