"""Every link of the README, the docs and the notebooks leads somewhere, on GitHub and in `make lab`."""

import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import nbformat
import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[1]
PAGES = sorted(page for pattern in ("*.md", "docs/*.md", "notebooks/*.ipynb") for page in ROOT.glob(pattern))


def parse_markdown(page):
    if page.suffix == ".ipynb":
        texts = [cell.source for cell in nbformat.read(page, 4).cells if cell.cell_type == "markdown"]
    else:
        texts = [page.read_text(encoding="utf-8")]
    return [token for text in texts for token in MarkdownIt().enable("table").parse(text)]


def list_fragments(page, for_jupyterlab):
    """GitHub drops a heading's punctuation and ignores case. JupyterLab keeps both."""
    tokens = parse_markdown(page)
    headings = [tokens[index + 1].children for index, token in enumerate(tokens) if token.type == "heading_open"]
    ids = {"".join(part.content for part in heading).replace(" ", "-") for heading in headings}
    github_ids = {re.sub(r"[^\w-]", "", heading_id) for heading_id in ids}
    return ids & github_ids if for_jupyterlab else {heading_id.lower() for heading_id in github_ids}


def list_links(page):
    inline = [child for token in parse_markdown(page) for child in token.children or ()]
    return list(filter(None, (token.attrGet("href") or token.attrGet("src") for token in inline)))


def find_broken_links(page, root=ROOT):
    for link in list_links(page):
        parts = urlsplit(link)
        target = (page.parent / unquote(parts.path)).resolve() if parts.path else page
        for_jupyterlab = page.suffix == ".ipynb"
        fragment = unquote(parts.fragment if for_jupyterlab else parts.fragment.lower())
        if not parts.scheme and not (
            target.is_relative_to(root)
            and target.exists()
            and (not fragment or target.suffix == ".md" and fragment in list_fragments(target, for_jupyterlab))
        ):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_of_the_project_and_to_a_heading_there(page):
    assert not list(find_broken_links(page))


def test_broken_links_are_found(tmp_path):
    page = tmp_path.resolve() / "a.md"
    page.write_text("# Is `it` so?\n[](#is-it-so) [](a.md#no) ![](b.png) [](..) [](https://example.invalid) `[](c)`")
    assert list(find_broken_links(page, page.parent)) == ["a.md#no", "b.png", ".."]
    page.write_text("# Is it\n# So?")
    notebook = page.with_suffix(".ipynb")
    cell = nbformat.v4.new_markdown_cell("[](a.md#Is-it) [](a.md#is-it) [](a.md#So)")
    nbformat.write(nbformat.v4.new_notebook(cells=[cell]), notebook)
    assert list(find_broken_links(notebook, page.parent)) == ["a.md#is-it", "a.md#So"]
