"""Keeps a few cases of a long parametrized test in the default run."""

import pytest


def slow_except(names, *quick):
    """Returns `names` as parameters, of which all but `quick` run only with --slow."""
    assert set(quick) <= set(names)
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]
