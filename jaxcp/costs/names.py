"""The costs that can be asked for by name."""

from jaxcp.base import checks
from jaxcp.costs.absolute import L1
from jaxcp.costs.base import Cost
from jaxcp.costs.counts import Bernoulli, Poisson
from jaxcp.costs.gaussian import Mean, MeanVariance, Rank, Variance
from jaxcp.costs.kernel import Kernel
from jaxcp.costs.linear import Linear
from jaxcp.costs.multivariate import Covariance

_BY_NAME: dict[str, type[Cost]] = {
    "mean": Mean,
    "variance": Variance,
    "meanvar": MeanVariance,
    "linear": Linear,
    "poisson": Poisson,
    "bernoulli": Bernoulli,
    "rank": Rank,
    "l1": L1,
    "rbf": Kernel,
    "covariance": Covariance,
}


def as_cost(cost: str | Cost) -> Cost:
    """A cost from its name, or as it is."""
    if isinstance(cost, Cost):
        return cost
    checks.check_choice(_BY_NAME, cost=cost)
    return _BY_NAME[cost]()
