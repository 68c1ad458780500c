"""The scenarios of patches/weights."""
