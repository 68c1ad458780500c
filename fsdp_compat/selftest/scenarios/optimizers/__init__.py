"""Scenarios for the optimizers patches."""
