"""Bayesian changepoint inference on whole series, and the recursion that streams share."""
