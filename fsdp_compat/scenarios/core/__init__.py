"""Scenarios of patches/core."""
