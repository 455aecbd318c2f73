"""Costs of a segment: how badly one set of parameters fits its points."""

from jaxcp.costs.base import Cost
from jaxcp.costs.channels import Channels
from jaxcp.costs.gaussian import Mean, MeanVariance, Rank, Variance
from jaxcp.costs.linear import Linear
from jaxcp.costs.names import as_cost
from jaxcp.costs.poisson import Poisson

__all__ = ["Channels", "Cost", "Linear", "Mean", "MeanVariance", "Poisson", "Rank", "Variance", "as_cost"]
