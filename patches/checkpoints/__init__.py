"""Saving a model, and resuming a run."""
