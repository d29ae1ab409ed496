"""Applies mixed-precision policies to Flax models, both NNX and linen.

Importing this module also lets `flax.serialization` save and restore loss scales.
"""

import sys
from collections.abc import Mapping
from typing import Any, TypeVar

from mp_core.extras import needs_extra
from mp_core.policy import PolicyLike, as_policy

with needs_extra("flax"):
    from flax import linen

    from mp_core.flax import linen_models, serialization  # noqa: F401

__all__ = ["with_policy"]

M = TypeVar("M")


def with_policy(
    model: M, policy: PolicyLike | None = None, rules: Mapping[Any, PolicyLike] | None = None
) -> M:
    """Returns a copy of a Flax model that runs under a mixed-precision policy.

    The copy has the same variables at the same paths, so the two models can load each other's checkpoints.
    Its calls run under `autocast`. Wrap a linen model before `init`, `apply` or `bind`. Wrap an NNX model
    before you create its optimizer, because parameters are cast to the parameter dtype.

    Args:
        model: An instance of `flax.nnx.Module` or `flax.linen.Module`. It is not modified.
        policy: The policy of every module that no rule covers. None uses the ambient policy at each call.
        rules: A dict from module classes, paths such as `"blocks/*/down"`, or NNX module instances, to
            policies. A rule also applies to the children of the modules that it matches.

    Returns:
        An instance of a subclass of `type(model)`.

    Raises:
        TypeError: If `model` is not an instance of a Flax module, or a rule's key is of another kind.
        ValueError: If a policy string is invalid, a linen model is already bound, or a rule matches no
            module. For a linen model, it is `init` that reports such a rule. Calling the returned model
            raises it if `policy` is None and there is no ambient policy.

    Warns:
        UserWarning: From a linen model's `apply`, if a rule matches no module.

    Example:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from flax import linen as nn
        >>> from mp_core.flax import with_policy
        >>> plain = nn.Sequential([nn.Dense(8), nn.Dense(2)])
        >>> model = with_policy(plain, "bf16", {"layers_1": "f32"})
        >>> params = jax.eval_shape(model.init, jax.random.key(0), jnp.ones(4))["params"]
        >>> {name: layer["kernel"].dtype.name for name, layer in params.items()}
        {'layers_0': 'bfloat16', 'layers_1': 'float32'}
    """
    policy = None if policy is None else as_policy(policy)
    # Some Flax releases can't import NNX on some JAX releases, so don't import it for a linen model. A caller
    # who has an NNX model has already imported it.
    if isinstance(model, getattr(sys.modules.get("flax.nnx"), "Module", ())):
        from mp_core.flax import nnx_models

        return nnx_models.with_policy(model, policy, rules)
    if isinstance(model, linen.Module):
        return linen_models.with_policy(model, policy, rules)
    got = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
    raise TypeError(f"with_policy: model must be an instance of nnx.Module or linen.Module, got {got}.")
