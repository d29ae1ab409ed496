"""No module imports itself through others, even inside a function or under `TYPE_CHECKING`."""

import ast
import graphlib
import pathlib

ROOT = pathlib.Path(__file__).parents[1]
FILES = {
    ".".join(file.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): file
    for package in (ROOT / "bench", ROOT / "mp_core", ROOT / "kernels/mp_kernels")
    for file in package.rglob("*.py")
}


def imported_by(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import, which this test cannot follow."
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else node.module for name in names)


def test_there_is_no_import_cycle():
    graph = {name: set(imported_by(file)) for name, file in FILES.items()}
    assert "mp_kernels.core.op" in graph["mp_kernels.runtime.primitive"]
    graphlib.TopologicalSorter(graph).prepare()  # Its error lists the modules of a cycle.
