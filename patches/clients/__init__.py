"""Faults of the libraries that people train with. Each patch is gated on its library."""
