"""Build the documentation site from README.md, docs/, executed notebooks and interp/__init__.pyi.

The source is parsed and not imported. The build fails on a broken link or anchor, an export
without an entry, or a resource that loads from another host.
"""

import html
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import griffe
import nbformat
import yaml

ROOT = Path(__file__).parents[1]
BUILD_DIRECTORY = ROOT / "cache" / "docs"
PAGE_DIRECTORY = BUILD_DIRECTORY / "docs"
SITE_DIRECTORY = BUILD_DIRECTORY / "site"
REMOTE_RESOURCE_PATTERN = (
    r"""(?:\bsrc=|<link\b[^>]*\bhref=|\burl\()["']?((?:https?:)?//[^"')\s>]+)"""
)
# The reference has a page per subpackage. One that is not listed here is titled by its name.
REFERENCE_TITLES = {
    "hooked_vlm": "Model and activation cache",
    "backbones": "Prompts and checkpoints",
    "core": "Roles and vocabulary",
    "engine": "Generations and options",
    "runs": "Run options",
    "sae": "SAEs",
}


def render_output(output: nbformat.NotebookNode) -> str:
    """Return a stored output as HTML, from its HTML, its PNG image or else its text."""
    data = output.get("data") or {"text/plain": output.text}
    if "text/html" in data:
        return data["text/html"]
    if "image/png" in data:
        content = "".join(data["image/png"].split())
        return f'<img src="data:image/png;base64,{content}" alt="The plot of the code above">'
    return f"<pre>{html.escape(data['text/plain'])}</pre>"


def render_notebook(notebook: nbformat.NotebookNode) -> str:
    """Return Markdown with each cell, followed by its stored outputs."""
    blocks = []
    for cell in notebook.cells:
        blocks.append(f"```python\n{cell.source}\n```" if cell.cell_type == "code" else cell.source)
        for output in cell.get("outputs", ()):
            blocks.append(f'<div class="notebook-output">\n{render_output(output)}\n</div>')
    return "\n\n".join(blocks) + "\n"


def write_notebook_pages() -> None:
    """Write a page for each notebook."""
    for path in ROOT.glob("notebooks/*.ipynb"):
        text = render_notebook(nbformat.read(path, as_version=4))
        (PAGE_DIRECTORY / f"{path.stem}.md").write_text(text, encoding="utf-8")


def write_home_page() -> None:
    """Copy README.md to index.md. Links to files that have no page become plain text."""
    text = (ROOT / "README.md").read_text(encoding="utf-8")
    for page in PAGE_DIRECTORY.glob("*.md"):
        text = text.replace(f"](notebooks/{page.stem}.ipynb)", f"](docs/{page.name})")
    text = re.sub(r"\[([^]]+)\]\((?!docs/|https?:|#)[^)]+\)", r"\1", text)
    (PAGE_DIRECTORY / "index.md").write_text(text.replace("](docs/", "]("), encoding="utf-8")


def list_inherited_members(export: griffe.Object, exported_paths: set[str]) -> list[str]:
    """List the public members inherited from bases that have no entry in the reference."""
    if not export.is_class:
        return []
    bases = export.mro()
    documented_names = {
        name for base in bases if base.path in exported_paths for name in base.all_members
    }
    names = set(export.inherited_members) - documented_names
    return sorted(name for name in names if not name.startswith("_"))


def get_export_paths(package: griffe.Module) -> dict[str, str]:
    """Map each export to its definition. griffe merges the stub's imports into the package's."""
    return {name: path for name, path in package.imports.items() if path.startswith("interp.")}


def write_reference(package: griffe.Module) -> list[str]:
    """Write a reference page for each subpackage that has exports, and return their paths."""
    targets = get_export_paths(package)
    entries = defaultdict(list)
    for name, target in sorted(targets.items(), key=lambda item: item[0].casefold()):
        inherited = list_inherited_members(
            package[target.removeprefix("interp.")], set(targets.values())
        )
        entries[target.split(".")[1]].append(
            f"::: {target}\n    options:\n      heading: interp.{name}\n"
            f"      inherited_members: {inherited}\n"
        )
    (PAGE_DIRECTORY / "reference").mkdir()
    paths = {}
    for subpackage, directives in entries.items():
        title = REFERENCE_TITLES.get(subpackage, subpackage.capitalize())
        paths[title] = f"reference/{subpackage}.md"
        text = "\n".join([f"# {title}\n", *directives])
        (PAGE_DIRECTORY / paths[title]).write_text(text, encoding="utf-8")
    return [paths[title] for title in sorted(paths)]


def list_site_errors(package: griffe.Module) -> list[str]:
    """List the exports that the built site lacks, and the resources that it loads remotely."""
    files = [*SITE_DIRECTORY.rglob("*.html"), *SITE_DIRECTORY.rglob("*.css")]
    text = "".join(file.read_text(encoding="utf-8") for file in files)
    ids = set(re.findall(r'id="(interp[.\w]+)"', text))
    missing = [name for name, path in get_export_paths(package).items() if path not in ids]
    urls = set(re.findall(REMOTE_RESOURCE_PATTERN, text))
    return [
        *(f"interp.{name} has no entry in the API reference." for name in missing),
        *(f"The site loads {url} from another host." for url in sorted(urls)),
    ]


def main() -> None:
    package = griffe.load("interp", search_paths=[ROOT], allow_inspection=False)
    shutil.rmtree(BUILD_DIRECTORY, ignore_errors=True)
    shutil.copytree(ROOT / "docs", PAGE_DIRECTORY, ignore=shutil.ignore_patterns("site.yml"))
    write_notebook_pages()
    write_home_page()
    config = yaml.safe_load((ROOT / "docs/site.yml").read_text(encoding="utf-8"))
    config["nav"].append({"API reference": write_reference(package)})
    (BUILD_DIRECTORY / "mkdocs.yml").write_text(yaml.safe_dump(config), encoding="utf-8")
    command = [sys.executable, "-m", "zensical", "build", "--strict"]
    if exit_code := subprocess.run(command, cwd=BUILD_DIRECTORY, check=False).returncode:
        sys.exit(exit_code)
    if errors := list_site_errors(package):
        sys.exit("\n".join(errors))


if __name__ == "__main__":
    main()
