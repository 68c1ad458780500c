"""Draws jobs, runs each on one process, on stock libraries and patched, and looks for harm that the patches do."""
