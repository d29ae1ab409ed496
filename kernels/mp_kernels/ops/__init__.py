"""The op families. Each folder holds an op, its jnp definition, and its kernels for each backend."""
