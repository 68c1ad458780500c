"""What the patches for loading share."""
