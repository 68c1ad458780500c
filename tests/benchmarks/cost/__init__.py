"""What the patches cost and save, with stock and patched measured in one run."""
