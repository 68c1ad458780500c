"""Keeps track of what the patches rely on in the patched libraries."""
