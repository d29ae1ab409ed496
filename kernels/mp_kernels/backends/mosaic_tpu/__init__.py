"""Helpers shared by the Mosaic TPU kernels."""
