"""The policy-aware functions, one module for each family.

Each function checks its arguments, reads the policy and the backend once, and applies an op of `mp_kernels`.
"""
