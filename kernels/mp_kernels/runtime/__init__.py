"""Runs any op: the JAX primitive, the choice of backend, partitioning and tuning."""
