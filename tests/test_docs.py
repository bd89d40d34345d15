"""The manual's links lead somewhere, and the files that it and the code name exist."""

import re

import pytest

from tests.support.reference import ROOT

PACKAGE = ROOT / "lightning_gpuprof"
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("tests/**/README.md")]


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors_of(page):
    """By GitHub's rule: lower case, no punctuation, and hyphens for spaces."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def exists(link, folder, page=None):
    name, _, anchor = link.partition("#")
    target = folder / name if name else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links(page):
    links = [link for link in re.findall(r"\]\(([^)\s]+)\)", prose_of(page)) if "://" not in link]
    assert [link for link in links if not exists(link, page.parent, page)] == []


def test_pages_that_the_code_names():
    sources = [path for folder in (PACKAGE, ROOT / "benchmarks", ROOT / "examples") for path in folder.rglob("*.py")]
    named = [(path.name, link) for path in sources for link in re.findall(r"docs/[\w-]+\.md[#\w-]*", path.read_text())]
    assert named and [(name, link) for name, link in named if not exists(link, ROOT)] == []


def test_files_that_the_architecture_page_names():
    """It may leave out the first folders of a path."""
    paths = [path for folder in (PACKAGE, ROOT / "tests") for path in folder.rglob("*")]
    known = [f"/{path.relative_to(ROOT).as_posix()}{'/' if path.is_dir() else ''}" for path in [*paths, ROOT / "tests"]]
    named = re.findall(r"`([\w/]+(?:/|\.py|\.csv))`", (ROOT / "docs/architecture.md").read_text())
    assert named and [name for name in named if not any(path.endswith(f"/{name}") for path in known)] == []
