"""Helpers shared by the Triton kernels."""
