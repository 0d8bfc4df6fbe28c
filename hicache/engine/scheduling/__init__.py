"""Who runs in each step, and how much."""
