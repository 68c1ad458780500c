"""Patches for RAM-efficient loading."""
