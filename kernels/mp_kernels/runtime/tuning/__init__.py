"""Measured choices: the search, and the cache of its winners."""
