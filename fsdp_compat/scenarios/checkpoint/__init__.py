"""Scenarios of patches/checkpoint."""
