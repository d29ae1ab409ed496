"""Small helpers for building and reading JAX programs."""

import jax


def with_gradients(fn):
    """`(cotangent, *args) -> (fn(*args), the gradients of args)`."""

    def both(cotangent, *args):
        result, pull = jax.vjp(fn, *args)
        return result, pull(cotangent)

    return both


def lower_for(chip, fn, *args):
    """The program's text, lowered for a chip by CPU-only JAX."""
    with jax.sharding.use_abstract_mesh(chip.abstract_mesh()):
        return jax.jit(fn).trace(*args).lower(lowering_platforms=(chip.platform,)).as_text(debug_info=True)


def saved_bytes(fn, *args):
    """What the forward pass keeps for the backward pass."""
    residuals = jax.eval_shape(lambda *xs: jax.tree.leaves(jax.vjp(fn, *xs)[1]), *args)
    return sum(r.size * r.dtype.itemsize for r in residuals)
