"""The kernel backends: where each one runs, and the helpers that its kernels share."""
