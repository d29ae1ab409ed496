"""Recognises norms and attention in a jaxpr, so that autocast can replace them with this library's ops.

`graph` removes the differences in spelling: it looks inside calls, folds constants, and follows each axis
through transposes and broadcasts. `norms` and `attention` then match one formula each, and `search` tries
them.
"""
