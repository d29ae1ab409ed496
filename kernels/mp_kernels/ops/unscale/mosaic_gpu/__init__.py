"""The Mosaic GPU kernels for gradient trees, and the choice of their tiles."""
