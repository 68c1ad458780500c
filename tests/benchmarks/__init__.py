"""Speed and memory, measured as ratios from one run. docs/cost.md has the figures."""
