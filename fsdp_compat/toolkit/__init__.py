"""Logic that several patches share."""
