"""One way to train the model: its optimizer, its first state and its step."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import mp_core as mp
import mp_core.optax as mpo
from bench import model
from bench.train import devices

State = dict[str, Any]  # "params" and "optimizer"

_WARMUP_STEPS = 20


@dataclasses.dataclass(frozen=True)
class Trainer:
    config: model.Config
    policy: mp.Policy
    ops: model.Ops
    loss_scale: mp.LossScale
    learning_rate: float
    mesh: jax.sharding.Mesh | None = None
    scope: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """The other methods must be called in here."""
        with self.scope(), jax.set_mesh(self.mesh) if self.mesh else contextlib.nullcontext():
            yield

    def init(self, seed: int) -> State:
        def first_state() -> State:
            params = model.init_params(jax.random.key(seed), self.config, self.policy)
            if self.mesh:
                params = jax.sharding.reshard(params, model.param_specs(self.config))
            return {"params": params, "optimizer": self._optimizer.init(params)}

        state = jax.jit(first_state)()
        # Committed to its device, as a step's results will be; or the second step would compile again.
        return state if self.mesh else jax.device_put(state, jax.local_devices()[0])

    def inputs(self, tokens: np.ndarray, overflow: bool = False) -> tuple[jax.Array, jax.Array]:
        """The batch, and a gain for each device: 1, or inf on this process's devices to plant an overflow."""
        gains = np.full(self.mesh.size if self.mesh else 1, np.inf if overflow else 1, np.float32)
        if not self.mesh:
            return jnp.asarray(tokens), jnp.asarray(gains)
        return (
            devices.place(tokens, jax.NamedSharding(self.mesh, model.TOKENS_SPEC)),
            devices.place(gains, jax.NamedSharding(self.mesh, jax.P(self.mesh.axis_names))),
        )

    @functools.cached_property
    def step(self) -> Callable[[State, jax.Array, jax.Array], tuple[State, jax.Array]]:
        """`(state, *inputs) -> (state, loss)`. It consumes the state that it is given."""

        def train_step(state: State, tokens: jax.Array, gains: jax.Array) -> tuple[State, jax.Array]:
            def objective(params: model.Params) -> tuple[jax.Array, jax.Array]:
                loss = model.loss(self.ops, self.config, params, tokens)
                return mpo.scale_backward(loss * jnp.max(gains), state), loss

            grads, loss = jax.grad(objective, has_aux=True)(state["params"])
            updates, optimizer = self._optimizer.update(grads, state["optimizer"], state["params"])
            return {"params": optax.apply_updates(state["params"], updates), "optimizer": optimizer}, loss

        return jax.jit(train_step, donate_argnums=0)

    @functools.cached_property
    def _optimizer(self) -> optax.GradientTransformation:
        # The schedule doesn't know the number of steps, so a finished run can be resumed with more of them.
        def schedule(count: Any) -> jax.Array:
            progress = (count + 1).astype(jnp.float32) / _WARMUP_STEPS
            return self.learning_rate * jnp.minimum(progress, jax.lax.rsqrt(progress))

        adamw = optax.adamw(schedule, b2=0.95, weight_decay=0.01)
        return mpo.loss_scaled(optax.chain(optax.clip_by_global_norm(1.0), adamw), self.loss_scale)
