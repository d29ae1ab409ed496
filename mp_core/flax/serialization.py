"""Importing this module registers the loss scales with `flax.serialization`.

As with `flax.struct`, a state dict holds the pytree's leaves, and static fields come from the target.
"""

from typing import Any

from flax import serialization

from mp_core.loss_scale import DynamicLossScale, NoOpLossScale, StaticLossScale, leaf_names, with_fields


def _to_state_dict(scale: Any) -> dict[str, Any]:
    return {name: serialization.to_state_dict(getattr(scale, name)) for name in leaf_names(scale)}


def _from_state_dict(target: Any, state: Any) -> Any:
    names = leaf_names(target)
    if not isinstance(state, dict) or set(state) != set(names):
        found = sorted(state) if isinstance(state, dict) else state
        raise ValueError(
            f"Can't restore a {type(target).__name__} at {serialization.current_path()}: it needs the "
            f"entries {sorted(names)}, and the checkpoint has {found!r}. "
            "Restore into the kind of loss scale that was saved."
        )
    fields = {name: serialization.from_state_dict(getattr(target, name), state[name], name) for name in names}
    return with_fields(target, **fields)


for _scale_type in (NoOpLossScale, StaticLossScale, DynamicLossScale):
    serialization.register_serialization_state(_scale_type, _to_state_dict, _from_state_dict, override=True)
