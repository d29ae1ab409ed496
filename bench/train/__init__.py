"""`python -m bench train`: a byte-level language model, trained through the fused ops."""
