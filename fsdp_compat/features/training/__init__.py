"""What the patches for a training step share."""
