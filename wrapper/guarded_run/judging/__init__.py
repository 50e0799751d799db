"""Observations to a verdict and a root cause. Pure."""
