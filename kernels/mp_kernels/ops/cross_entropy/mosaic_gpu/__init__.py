"""The cross-entropy's kernel in Mosaic GPU."""
