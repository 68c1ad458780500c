"""Training on a quantized base."""
