"""Evaluating and generating: disposable copies of the weights, and those that a pass leaves gathered."""
