"""The card of `fit`, which needs no compiler and shares no code with the simulated one.

Its tensors have shapes and addresses, and mostly no values. They are plain tensors on the device `cpu:0`, while the
host's are on `cpu`. So the libraries run as on CPU ranks, and a move between the two is still a copy.
"""
