"""Helpers shared by the Mosaic GPU kernels."""
