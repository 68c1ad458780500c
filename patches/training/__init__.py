"""Faults that change what a training step computes, or keep it from finishing."""
