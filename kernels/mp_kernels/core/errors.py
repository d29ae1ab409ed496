"""The error for an op that a backend cannot run, and the wording that such messages share."""

import dataclasses
from typing import Any


class UnsupportedError(ValueError):
    """The backend named by an op's `backend=` argument cannot run that op here.

    The message gives the reason, such as the dtype, the chip or the JAX version, and what to use instead.
    `use_backend` never raises this error: it falls back to jnp.

    Example:
        >>> import jax.numpy as jnp
        >>> import mp_core as mp
        >>> try:
        ...     mp.rms_norm(jnp.ones((64, 512), jnp.float16), backend="mosaic_tpu")
        ... except mp.UnsupportedError as error:
        ...     print(error)
        rms_norm: backend 'mosaic_tpu' has no float16 (x is float16[64, 512]).
        Use bfloat16, or backend='auto' to fall back to XLA.
    """


@dataclasses.dataclass(frozen=True)
class Refusal:
    """Why a backend cannot run an op.

    Attributes:
        reason: Completes the sentence "backend 'x' ...".
        remedy: Completes the sentence "Use ...". It is empty if only another backend would help.
        about_operands: True if other operands could be accepted, and False if the machine is the cause.
    """

    reason: str
    remedy: str = ""
    about_operands: bool = False

    def error(self, op_name: str, backend: str) -> UnsupportedError:
        remedies = ", or ".join(filter(None, (self.remedy, "backend='auto' to fall back to XLA")))
        return UnsupportedError(f"{op_name}: backend {backend!r} {self.reason}.\nUse {remedies}.")


def describe(aval: Any) -> str:
    """An array's type as errors and reports print it, such as `float16[64, 512]`."""
    return f"{aval.dtype}[{', '.join(map(str, aval.shape))}]"
