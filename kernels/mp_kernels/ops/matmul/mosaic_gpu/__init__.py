"""The Mosaic GPU kernels for matrix products, and the choice of their tiles."""
