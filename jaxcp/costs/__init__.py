"""Costs of a segment: how badly one set of parameters fits its points."""

from jaxcp.costs.absolute import L1
from jaxcp.costs.base import Cost, Mergeable, Part, Points
from jaxcp.costs.channels import Channels
from jaxcp.costs.counts import Bernoulli, Poisson
from jaxcp.costs.gaussian import Mean, MeanVariance, Rank, Variance
from jaxcp.costs.kernel import Kernel
from jaxcp.costs.linear import Linear
from jaxcp.costs.multivariate import Covariance, Regression
from jaxcp.costs.names import as_cost

__all__ = [
    "L1",
    "Bernoulli",
    "Channels",
    "Cost",
    "Covariance",
    "Kernel",
    "Linear",
    "Mean",
    "MeanVariance",
    "Mergeable",
    "Part",
    "Points",
    "Poisson",
    "Rank",
    "Regression",
    "Variance",
    "as_cost",
]
