"""Softmax attention: on cuDNN, in our own kernels, or in jnp on blocks of queries."""
