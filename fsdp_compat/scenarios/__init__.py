"""Small jobs on real ranks that show each fault, and the means to run them."""
