"""The grouped matrix product of mixture-of-experts models."""
