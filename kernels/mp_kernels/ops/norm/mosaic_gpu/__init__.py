"""The Mosaic GPU kernels for norms, and the choice of their tiles."""
