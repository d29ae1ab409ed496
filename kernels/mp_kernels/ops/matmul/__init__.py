"""Matrix products with an f32 accumulator, and their bias and activation."""
