"""A pytest plugin that decides which device a test runs on, on a host with a GPU or a TPU.

A test whose `backend` parameter is not interpreted runs on the accelerator, and so do the tests of the
benchmarks, which choose their own devices. Every other test runs on the CPU: the interpreters need it, and
the remaining tests state what happens there.
"""

import contextlib

import jax
import pytest

from tests.support.backends import Backend


def runs_on_accelerator(node):
    parameters = node.callspec.params.values() if hasattr(node, "callspec") else ()
    compiled = any(isinstance(value, Backend) and not value.interpret for value in parameters)
    return compiled or node.nodeid.startswith("tests/bench/")


@contextlib.contextmanager
def default_device_for(node):
    before = jax.config.jax_default_device
    if jax.default_backend() != "cpu" and not runs_on_accelerator(node):
        # The `jax.default_device` context would not reach the threads that the interpreters start.
        jax.config.update("jax_default_device", jax.devices("cpu")[0])
    try:
        yield
    finally:
        jax.config.update("jax_default_device", before)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    with default_device_for(item):
        return (yield)
