"""What the patches cost and save, with stock and patched measured in turn in one run."""
