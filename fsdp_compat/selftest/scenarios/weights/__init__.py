"""Scenarios for the weights patches."""
