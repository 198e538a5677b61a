"""Gives MkDocs the pages that are not files: the README as the front page, and the reference."""

import importlib
import inspect
import logging
import re
from pathlib import Path

from mkdocs.structure.files import File

PACKAGES = [
    "dimwise",
    "dimwise.torch",
    "dimwise.memory",
    "dimwise.memory.program",
    "dimwise.executorch",
    "dimwise.loops",
    "dimwise.sympy",
]
README = Path(__file__).parents[2] / "README.md"
log = logging.getLogger("mkdocs.hooks")


def render_reference(package):
    """Returns the reference page of `package`: each public name with its definition's docstring."""
    module = importlib.import_module(package)
    parts = [f"# {package}", inspect.getdoc(module)]
    for name in sorted(module.__all__, key=str.lower):
        value, source = getattr(module, name), f"{package}.{name}"
        if callable(value) and not value.__module__.startswith("dimwise"):
            parts.append(f"## {name}\n\nThe same as `{value.__module__}.{value.__name__}`.")
            continue
        if inspect.isclass(value) or inspect.isfunction(value):
            source = f"{value.__module__}.{value.__qualname__}"
            if not value.__doc__:
                log.warning("%s.%s has no docstring", package, name)
        parts.append(f"::: {source}\n    options: {{heading: {name}, toc_label: {name}}}")
    return "\n\n".join(parts)


def on_config(config):
    """Sets the navigation in `config`, with the guide in the order of the README's table."""
    listed = re.findall(r"^\|.*", README.read_text(encoding="utf-8"), re.MULTILINE)
    pages = re.findall(r"\(docs/([\w-]+\.md)\)", "\n".join(listed))
    pages += sorted(path.name for path in Path(config.docs_dir).glob("*.md"))
    config.nav = [
        "index.md",
        {"Guide": list(dict.fromkeys(pages))},
        {"Reference": [{package: f"reference/{package}.md"} for package in PACKAGES]},
    ]


def on_files(files, config):
    """Adds the front page and the reference pages to `files`."""
    front = README.read_text(encoding="utf-8").replace("](", "](../").replace("](../docs/", "](")
    front = re.sub(r"\]\(\.\./(#|https?:)", r"](\1", front)
    files.append(File.generated(config, "index.md", content=front))
    for package in PACKAGES:
        content = render_reference(package)
        files.append(File.generated(config, f"reference/{package}.md", content=content))


def on_page_markdown(markdown, page, config, files):
    """Returns `markdown` with each link that leaves docs/, and so the site, reduced to its text."""

    def replace_link(link):
        if not (README.parent / link[2].partition("#")[0]).exists():
            log.warning("%s links to %s, which does not exist", page.file.src_uri, link[2])
        return link[1]

    return re.sub(r"\[([^\]]*)\]\(\.\./([^)]*)\)", replace_link, markdown)
