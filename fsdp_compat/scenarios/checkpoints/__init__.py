"""The scenarios of patches/checkpoints."""
