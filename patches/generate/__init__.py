"""Generating and evaluating."""
