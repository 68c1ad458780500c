"""Faults that keep whole weights or gradients on every rank."""
