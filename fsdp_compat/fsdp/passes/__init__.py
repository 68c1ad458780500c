"""What FSDP does in a forward or backward pass, and how to do the parts that it misses."""
