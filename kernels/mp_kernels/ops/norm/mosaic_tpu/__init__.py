"""The Mosaic TPU kernels for norms, and the choice of their tiles."""
