"""Custom kernels, the self-check that each must pass at start, and the choice among them."""
