"""The Triton kernels for norms, and the choice of their tiles."""
