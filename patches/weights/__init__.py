"""Calling, editing and copying a sharded model."""
