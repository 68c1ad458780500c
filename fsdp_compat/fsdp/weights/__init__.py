"""A sharded model's weights: their index, their parts on this rank, and copies of the whole model."""
