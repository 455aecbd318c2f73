"""Step through `y[n, lanes]`, with many series side by side in the vector lanes."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxcp.backend import tuning, walks
from jaxcp.backend.reductions import Reduction, Score, Terms


class Sequential:
    """The schedule that is fastest on a CPU."""

    @staticmethod
    def length(y: Array) -> int:
        """How many points a series has."""
        return len(y)

    @staticmethod
    def reduce(terms: Terms, reductions: Sequence[Reduction], y: Array) -> tuple[Array, ...]:
        """Combine the terms of all values."""

        def step(totals: walks.Sums, value: Array) -> tuple[walks.Sums, None]:
            triples = zip(reductions, totals, terms(value))
            return tuple(reduction.combine(total, term) for reduction, total, term in triples), None

        start = tuple(
            jnp.full_like(term, reduction.identity) for reduction, term in zip(reductions, terms(y[0]))
        )
        totals, _ = lax.scan(step, start, y, unroll=tuning.UNROLL)
        return totals

    scores = staticmethod(walks.scores)

    @staticmethod
    def best(terms: Terms, score: Score, y: Array, slack: float) -> tuple[Array, Array]:
        """`walks.best`."""
        return walks.best(terms, score, y, slack, unroll=tuning.UNROLL)
