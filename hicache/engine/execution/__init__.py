"""A step's forward: attention, kernels and graphs."""
