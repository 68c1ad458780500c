"""Scenarios for the quantized patches."""
