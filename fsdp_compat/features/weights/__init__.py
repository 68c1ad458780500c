"""Calling and editing the parts of a sharded model."""
