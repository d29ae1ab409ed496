"""The Mosaic TPU kernels for gradient trees, and the choice of their tiles."""
