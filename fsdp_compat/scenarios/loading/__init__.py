"""The scenarios of patches/loading."""
