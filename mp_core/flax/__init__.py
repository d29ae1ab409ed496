"""Policies for Flax models, NNX and linen. Importing it also teaches `flax.serialization` the loss scales."""

from collections.abc import Mapping
from typing import Any, TypeVar

from mp_core.modules.extras import needs_extra
from mp_core.policy import as_policy

with needs_extra("flax"):
    from flax import linen, nnx

    from mp_core.flax import linen_models, nnx_models, serialization  # noqa: F401

__all__ = ["with_policy"]

M = TypeVar("M")


def with_policy(model: M, policy: Any = None, rules: Mapping[Any, Any] | None = None) -> M:
    """A copy of `model` that runs under `policy`, and whose modules named in `rules` run under theirs.

    `rules` maps classes, paths such as `"blocks/*/down"` and, in NNX, instances to policies. With no
    `policy`, each call takes the ambient one. The copy has the same variables at the same paths, so
    checkpoints load both ways.
    """
    policy = None if policy is None else as_policy(policy)
    if isinstance(model, nnx.Module):
        return nnx_models.with_policy(model, policy, rules)
    if isinstance(model, linen.Module):
        return linen_models.with_policy(model, policy, rules)
    got = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
    raise TypeError(f"with_policy: model must be an instance of nnx.Module or linen.Module, got {got}.")
