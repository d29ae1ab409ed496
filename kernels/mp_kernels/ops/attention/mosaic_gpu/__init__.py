"""Flash attention for NVIDIA GPUs, in Mosaic GPU."""
