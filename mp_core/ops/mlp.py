"""`gated_mlp`."""

from typing import Any

import jax
from jax.typing import ArrayLike

from mp_core.ops import arguments, products
from mp_core.ops.eager import jitted_when_eager
from mp_core.ops.norms import rms_norm
from mp_core.ops.products import Activation
from mp_core.policy import PolicyLike
from mp_core.scope import Backend, resolve_backend, resolve_policy
from mp_kernels.core.arrays import BF16
from mp_kernels.core.errors import describe
from mp_kernels.core.op import Dtypes
from mp_kernels.ops.gated_mlp.op import Gate
from mp_kernels.ops.matmul import shapes
from mp_kernels.ops.matmul.activations import ACTIVATIONS
from mp_kernels.runtime.dispatch import Request
from mp_kernels.runtime.primitive import call


@jitted_when_eager("x", "w_gate", "w_up", "w_down", "norm_scale")
def gated_mlp(
    x: ArrayLike,
    w_gate: ArrayLike,
    w_up: ArrayLike,
    w_down: ArrayLike,
    *,
    activation: Activation = "silu",
    norm_scale: ArrayLike | None = None,
    eps: float = 1e-6,
    policy: PolicyLike | None = None,
    backend: Backend | None = None,
    interpret: bool | None = None,
) -> jax.Array:
    """Computes `(activation(h @ w_gate) * (h @ w_up)) @ w_down`, the feed-forward layer of Llama and Gemma.

    `h` is `x`, or `rms_norm(x, norm_scale, eps=eps)` if `norm_scale` is given. The backward pass keeps `x`
    and the two hidden products, and recomputes the norm and the activation. No product is computed twice.

    Args:
        x: The input, `[..., width]`.
        w_gate: The weights of the activated branch, `[width, hidden]`.
        w_up: The weights of the linear branch, `[width, hidden]`.
        w_down: The output weights, `[hidden, out]`.
        activation: "silu", "gelu" or "relu", each as `jax.nn` defines it by default.
        norm_scale: The scale of an RMSNorm that is applied first, `[width]`, or None for no norm.
        eps: A Python number that the norm adds to the mean square.
        policy: The policy for this call. The default is `current_policy()`.
        backend: The backend that must run the products and the norm. The default comes from `use_backend`, or
            is "auto".
        interpret: Whether to run the kernels in Pallas's interpreter, which works on any machine.

    Returns:
        The result, `[..., out]`, in the policy's output dtype, or without a policy in the operands' dtype.

    Raises:
        TypeError: If an operand is not a floating array.
        ValueError: If an operand has the wrong shape, or the activation or another option is unknown.
        UnsupportedError: If `backend` names a backend that cannot run this call.

    Example:
        >>> import jax.numpy as jnp
        >>> import mp_core as mp
        >>> x, w = jnp.ones((1, 2)), jnp.ones((2, 2))
        >>> mp.gated_mlp(x, w, w, w, activation="relu", policy="c=bf16").tolist()
        [[8.0, 8.0]]
    """
    name = "gated_mlp"
    arguments.one_of(name, "activation", activation, ACTIVATIONS)
    eps = arguments.static_number(name, "eps", eps, least=0)
    given = {"x": x, "w_gate": w_gate, "w_up": w_up, "w_down": w_down, "norm_scale": norm_scale}
    if norm_scale is None:
        del given["norm_scale"]
    operands = {key: arguments.floating_array(name, key, value) for key, value in given.items()}  # type: ignore[arg-type]
    _check_shapes(operands)
    request, resolved = resolve_backend(name, backend, interpret), resolve_policy(policy)
    compute, out = arguments.policy_dtypes(
        name, policy, *(operands[key] for key in given if key != "norm_scale")
    )

    def product(a: jax.Array, b: jax.Array, dtype: Any) -> jax.Array:
        a, b, labels = shapes.for_matmul(name, "ab", a, b)
        return call(
            products.plain_dot(name, labels, compute, dtype, resolved), request, {"lhs": a, "rhs": b}
        )["y"]

    def layer(operands: dict[str, jax.Array]) -> jax.Array:
        h = operands["x"]
        if "norm_scale" in operands:
            h = rms_norm(
                h, operands["norm_scale"], eps=eps, out_dtype=compute, backend=backend, interpret=interpret
            )
        hidden = {branch: product(h, operands[f"w_{branch}"], compute) for branch in ("gate", "up")}
        gate = Gate(
            name="gated_mlp_activation", out_dtypes=Dtypes(y=compute), activation=activation, rank=h.ndim
        )
        return product(call(gate, Request(), hidden)["y"], operands["w_down"], out)

    if norm_scale is None:
        operands["x"] = operands["x"].astype(compute)
    if compute == BF16:
        # The weights' gradients then reach memory in bf16, as in plain JAX. f16 lacks the range for that.
        operands |= {key: operands[key].astype(compute) for key in ("w_gate", "w_up", "w_down")}
    return jax.checkpoint(layer, policy=_is_kept)(operands)


def _is_kept(primitive: Any, *avals: Any, **params: Any) -> bool:
    """Keeps the products, which a policy sees as `dot_general`, and the weights' casts."""
    return primitive.name in ("dot_general", "convert_element_type")


def _check_shapes(operands: dict[str, jax.Array]) -> None:
    x, w_gate, w_down = operands["x"], operands["w_gate"], operands["w_down"]
    if x.ndim == 0:
        raise ValueError(f"gated_mlp: x must have shape [..., width], but it is {describe(x)}.")
    hidden, out = (w.shape[-1] if w.ndim == 2 else size for w, size in ((w_gate, "hidden"), (w_down, "out")))
    width = x.shape[-1]
    wanted = {
        "w_gate": (width, hidden),
        "w_up": (width, hidden),
        "w_down": (hidden, out),
        "norm_scale": (width,),
    }
    for name, shape in wanted.items():
        if name in operands and operands[name].shape != shape:
            raise ValueError(
                f"gated_mlp: {name} must have shape [{', '.join(map(str, shape))}] to go with x, which is "
                f"{describe(x)}, but it is {describe(operands[name])}."
            )
