"""Faults at the heart of FSDP jobs: the cache, state dicts, uneven generation and meta init."""
