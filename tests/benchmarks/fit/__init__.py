"""Compares `fit` with real runs and with other estimators, and times it. docs/fit.md has the results."""
