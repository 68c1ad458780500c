"""The scenarios of patches/wrapping."""
