"""The links in the docs lead somewhere, and so do the pages that the code names."""

import re
import subprocess
from pathlib import Path

import pytest

import stacks

pytestmark = pytest.mark.quick

FENCED_CODE = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
RELATIVE_LINK = re.compile(r"\]\((?!\w+://)([^)\s]+)\)")
PAGE_NAMED_IN_CODE = re.compile(r"\bdocs/[\w-]+\.md(?:#[\w-]+)?")


def tracked(pattern: str) -> list[Path]:
    names = subprocess.check_output(["git", "ls-files", pattern], cwd=stacks.ROOT, text=True)
    return [stacks.ROOT / name for name in names.splitlines()]


def prose(page: Path) -> str:
    return FENCED_CODE.sub("", page.read_text(encoding="utf-8"))


def anchors(page: Path) -> set[str]:
    """The anchors that GitHub makes of the page's headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link: str, page: Path) -> bool:
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def broken_links(page: Path) -> list[str]:
    return [link for link in RELATIVE_LINK.findall(prose(page)) if not resolves(link, page)]


def test_a_missing_page_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# `a_b`, c\n```\n# d\n```\n[](#a_b-c) [](page.md#d) [](other.md) [](https://example.org)\n")
    assert broken_links(page) == ["page.md#d", "other.md"]


def test_every_link_resolves():
    assert [f"{page.name}: {link}" for page in tracked("*.md") for link in broken_links(page)] == []


def test_every_page_that_the_code_names_exists():
    broken = []
    for source in tracked("*.py"):
        for link in PAGE_NAMED_IN_CODE.findall(source.read_text(encoding="utf-8")):
            if not resolves(link, stacks.ROOT / "README.md"):
                broken.append(f"{source.relative_to(stacks.ROOT)}: {link}")
    assert broken == []
