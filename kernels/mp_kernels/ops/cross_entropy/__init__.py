"""The softmax cross-entropy of a product, in chunks of tokens."""
