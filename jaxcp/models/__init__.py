"""Conjugate models of the points within one segment."""

from jaxcp.models.base import Context, Model, Moments
from jaxcp.models.channels import Channels
from jaxcp.models.counts import Bernoulli, Poisson
from jaxcp.models.normal import KnownVariance, Normal
from jaxcp.models.regression import Regression

__all__ = [
    "Bernoulli",
    "Channels",
    "Context",
    "KnownVariance",
    "Model",
    "Moments",
    "Normal",
    "Poisson",
    "Regression",
]
