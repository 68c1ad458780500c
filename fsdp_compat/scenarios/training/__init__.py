"""The scenarios of patches/training."""
