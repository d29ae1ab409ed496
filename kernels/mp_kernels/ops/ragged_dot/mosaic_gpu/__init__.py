"""The grouped product on the Mosaic GPU matmul kernels."""
