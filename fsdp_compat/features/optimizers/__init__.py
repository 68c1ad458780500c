"""Makes an optimizer see shards as it would see whole parameters."""
