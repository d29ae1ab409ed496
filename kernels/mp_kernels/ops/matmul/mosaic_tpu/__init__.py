"""The Mosaic TPU kernels for matrix products, and the choice of their tiles."""
