"""`autocast`: trace a function as it was written, then run the trace with half-precision products.

`transform` turns the Python call into a jaxpr, and `interpreter` runs that jaxpr in stages: `dataflow` finds
each product's policy, `patterns` finds the norms and the attention to replace, `products` and `regions` turn
the equations into steps and group them for recomputation, and the steps are evaluated.
"""

from mp_core.casting.transform import autocast

__all__ = ["autocast"]
