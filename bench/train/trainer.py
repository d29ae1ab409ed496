"""The model's optimizer, initial state and training step."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal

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
    # The arguments of `half_precision`. With "nearest" it is not used, and Optax chooses the state's dtype.
    rounding: Literal["stochastic", "kahan", "nearest"] = "nearest"
    state_dtype: str | None = None

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """The other methods must be called inside this context."""
        with self.scope(), jax.set_mesh(self.mesh) if self.mesh else contextlib.nullcontext():
            yield

    def init(self, seed: int) -> State:
        def initial_state() -> State:
            params = model.init_params(jax.random.key(seed), self.config, self.policy)
            if self.mesh:
                params = jax.sharding.reshard(params, model.param_specs(self.config))
            return {"params": params, "optimizer": self._optimizer.init(params)}

        state = jax.jit(initial_state)()
        # Commit the state to its device, like a step's results, or the second step would compile again.
        return state if self.mesh else jax.device_put(state, jax.local_devices()[0])

    def inputs(self, tokens: np.ndarray, overflow: bool = False) -> tuple[jax.Array, jax.Array]:
        """The batch, and a factor on the loss for each device: 1, or inf to force an overflow here."""
        factors = np.full(self.mesh.size if self.mesh else 1, np.inf if overflow else 1, np.float32)
        if not self.mesh:
            return jnp.asarray(tokens), jnp.asarray(factors)
        return (
            devices.place(tokens, jax.NamedSharding(self.mesh, model.TOKENS_SPEC)),
            devices.place(factors, jax.NamedSharding(self.mesh, jax.P(self.mesh.axis_names))),
        )

    @functools.cached_property
    def step(self) -> Callable[[State, jax.Array, jax.Array], tuple[State, jax.Array]]:
        """`(state, *inputs) -> (state, loss)`. The state that is passed in is donated."""

        def train_step(state: State, tokens: jax.Array, factors: jax.Array) -> tuple[State, jax.Array]:
            def objective(params: model.Params) -> tuple[jax.Array, jax.Array]:
                loss = model.loss(self.ops, self.config, params, tokens)
                return mpo.scale_backward(loss * jnp.max(factors), state), loss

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
        optimizer = optax.chain(optax.clip_by_global_norm(1.0), adamw)
        if self.rounding != "nearest":
            dtype = jnp.bfloat16 if self.state_dtype == "bf16" else None
            optimizer = mpo.half_precision(optimizer, rounding=self.rounding, state_dtype=dtype)
        return mpo.loss_scaled(optimizer, self.loss_scale)
