"""Measures every scenario on every stack, and writes COMPATIBILITY.md from the results."""
