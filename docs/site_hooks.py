"""Hooks for the documentation site. The README is its home page, and groups the other pages."""

import pathlib
import re

import griffe
from mkdocs.structure.files import File

DOCS = pathlib.Path(__file__).parent
README = DOCS.parent / "README.md"


class ExampleSections(griffe.Extension):
    """Renames "Example:" in docstrings to "Examples:", the only heading whose doctests render as code."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)


def on_config(config):
    groups = re.findall(r"^\| ([A-Z][\w ]+) \| (\[.*\]\(docs/.*) \|$", README.read_text(), re.MULTILINE)
    nav = [{title: re.findall(r"\(docs/([\w-]+\.md)\)", links)} for title, links in groups]
    config.nav = [{"Home": "index.md"}, *nav, {"Examples": "examples/index.md"}]


def on_files(files, config):
    home = README.read_text().replace("](docs/examples)", "](examples/index.md)").replace("](docs/", "](")
    files.append(File.generated(config, "index.md", content=home))
    scripts = (
        f"## {path.name}\n\n````python\n{path.read_text()}````\n"
        for path in sorted(DOCS.glob("examples/*.py"))
    )
    files.append(File.generated(config, "examples/index.md", content="\n".join(["# Examples\n", *scripts])))
