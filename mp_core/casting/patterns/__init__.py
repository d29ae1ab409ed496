"""Recognizes norms, attention and losses in a jaxpr, so that autocast can replace them with our ops.

`graph` removes the differences in spelling: it looks inside calls, folds constants, and follows each axis
through transposes and broadcasts. `norms`, `attention` and `loss` then match one formula each, and `search`
tries them.
"""
