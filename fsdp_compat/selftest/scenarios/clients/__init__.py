"""Scenarios for the clients patches."""
