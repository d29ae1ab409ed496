"""One pass over a tree of gradients: unscale and check it, or measure it."""
