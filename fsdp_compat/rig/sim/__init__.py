"""A simulated accelerator, one card a rank: its own tensors, and a process group that refuses the host's.

docs/testing.md says what it shows and what it cannot.
"""
