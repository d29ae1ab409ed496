"""RMSNorm computed in f32, with or without a residual sum before it."""
