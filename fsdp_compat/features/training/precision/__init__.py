"""Tensors that stay in fp32 beside the 16-bit weights of mixed precision."""
