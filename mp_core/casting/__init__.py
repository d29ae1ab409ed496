"""`autocast`: trace a function as it was written, then run it again with the dtypes of `table.py`."""

from mp_core.casting.transform import autocast

__all__ = ["autocast"]
