"""Process-wide settings, which must be in place before JAX is imported, and the suite's options."""

import gc
import importlib.util
import os

import pytest

from bench.toolchain_env import LIBTPU_OFFLINE

_platforms = [name for name in os.environ.get("JAX_PLATFORMS", "").split(",") if name]
# The interpreters and the meshes need CPU devices. The first platform stays the default one.
if _platforms and "cpu" not in _platforms:
    os.environ["JAX_PLATFORMS"] += ",cpu"
# Without these variables, an installed libtpu asks a cloud metadata server about its host. On a real TPU
# they would describe the wrong chip, so there the tests are run with JAX_PLATFORMS=tpu.
if "tpu" not in _platforms and importlib.util.find_spec("libtpu") is not None:
    os.environ.update({name: value for name, value in LIBTPU_OFFLINE.items() if name != "JAX_PLATFORMS"})
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# A developer's own tuning results must not decide what `auto` does in a test.
os.environ["MP_TUNING_CACHE"] = ""

# Tracing makes many short-lived objects, and by default every few hundred of them start a collection.
gc.set_threshold(50_000, 20, 20)

pytest_plugins = ["tests.support.placement", "tests.support.skips"]


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture
def no_persistent_cache():
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    was_enabled = jax.config.jax_enable_compilation_cache
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()
    jax.clear_caches()  # Earlier tests may have loaded the same programs from it.
    yield
    jax.config.update("jax_enable_compilation_cache", was_enabled)
    compilation_cache.reset_cache()
