"""The scenarios of patches/clients."""
