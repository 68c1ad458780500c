"""The scenarios of patches/optimizers."""
