"""The project's own lint rules."""
