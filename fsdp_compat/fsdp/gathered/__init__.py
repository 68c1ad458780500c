"""A whole, disposable copy of a unit's weights, on which it runs without FSDP."""
