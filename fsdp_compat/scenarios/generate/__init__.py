"""The scenarios of patches/generate."""
