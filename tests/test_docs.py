"""The code in the README, the docs and the public docstrings runs, and the links in the docs are valid."""

import doctest
import importlib
import os
import pathlib
import pkgutil
import re
import subprocess
import sys

import pytest

import mp_core

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = ["mp_core", "mp_core.optax", "mp_core.flax", "mp_core.haiku", "mp_core.equinox"]
PUBLIC_NAMES = [f"{module}.{name}" for module in MODULES for name in importlib.import_module(module).__all__]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_the_code_of_each_page_runs(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text(code_of(page))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "kernels")])}
    # The pages are written for a CPU, and choose their own number of devices.
    environment["JAX_PLATFORMS"] = "cpu"
    del environment["JAX_NUM_CPU_DEVICES"]
    done = subprocess.run(
        [sys.executable, script], env=environment, cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_of_each_page_are_valid(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def doctests_of(public_name):
    """The docstrings that have examples, of this name and, if it is a class, of its members."""
    value = pkgutil.resolve_name(public_name)
    # Empty globals make each example import what it uses, as a reader has to.
    found = doctest.DocTestFinder().find(value, public_name, module=False, globs={})
    return [test for test in found if test.examples]


@pytest.mark.parametrize("name", [name for name in PUBLIC_NAMES if doctests_of(name)])
def test_the_examples_in_each_docstring_run(name):
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    report = []
    results = [runner.run(test, out=report.append) for test in doctests_of(name)]
    assert not any(result.failed for result in results), "".join(report)


def test_every_public_function_and_class_has_an_example():
    # A type alias, such as `LossScale`, is not callable and has no docstring at run time.
    names = [name for name in PUBLIC_NAMES if callable(pkgutil.resolve_name(name))]
    assert [name for name in names if not doctests_of(name)] == []


def test_the_api_page_names_everything_public():
    text = (ROOT / "docs/api.md").read_text()
    assert [name for name in mp_core.__all__ if not re.search(rf"\b{name}\b", text)] == []
