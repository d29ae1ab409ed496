"""Process-wide settings, which must be in place before JAX is imported, and the suite's options."""

import gc
import os

import pytest

# Without these, an installed libtpu asks a cloud metadata server about its host. On a real TPU they would
# hide the chip, so there the tests are run with JAX_PLATFORMS=tpu,cpu.
if "tpu" not in os.environ.get("JAX_PLATFORMS", ""):
    from bench.toolchain_env import keep_libtpu_offline

    keep_libtpu_offline()
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# A developer's own tuning results must not decide what `auto` does in a test.
os.environ["MP_TUNING_CACHE"] = ""


# Tracing makes many short-lived objects, and by default each few hundred start a collection.
gc.set_threshold(50_000, 20, 20)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption("--fail-on-skip", action="store_true", help="count a skipped test as a failure")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--fail-on-skip"):
        report.outcome = "failed"
        report.longrepr = f"skipped under --fail-on-skip: {report.longrepr}"
    return report
