"""The README and the manual, as blocks, tables, links and headings."""

import re
from typing import NamedTuple

from tests.recorded import ROOT

_FENCE = re.compile(r"^( *)```(.*)\n([\s\S]*?)^\1```$", re.MULTILINE)


class Block(NamedTuple):
    place: str
    language: str
    marks: tuple[str, ...]  # The words after the language.
    text: str

    @property
    def file(self):
        return next((mark.removeprefix("file=") for mark in self.marks if mark.startswith("file=")), None)


class Page:
    def __init__(self, path, text=None):
        self.path = path
        self.text = path.read_text(encoding="utf-8") if text is None else text
        self.prose = _FENCE.sub("", self.text)
        assert "```" not in self.prose, f"{path.name} has a block that is not closed"

    def __repr__(self):
        return self.path.name

    @property
    def blocks(self):
        blocks = []
        for match in _FENCE.finditer(self.text):
            language, *marks = match[2].split() or [""]
            line = self.text.count("\n", 0, match.start()) + 1
            blocks.append(Block(f"{self}:{line}", language, tuple(marks), match[3]))
        return blocks

    @property
    def anchors(self):
        headings = re.findall(r"^#+ (.*)", self.prose, re.MULTILINE)
        return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}

    @property
    def links(self):
        return re.findall(r"\]\(([^)\s]+)\)", self.prose)

    def rows(self, *headings):
        """Those of all the tables that have these columns, each as its cells by heading."""
        rows = []
        for table in re.findall(r"(?:^\|.*\n)+", self.prose, re.MULTILINE):
            head, _, *body = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
            if set(headings) <= set(head):
                rows += [dict(zip(head, cells, strict=True)) for cells in body]
        assert rows, f"{self} has no table with {headings}"
        return rows

    def column(self, heading, *others):
        """All that is in code font in it."""
        return {name for row in self.rows(heading, *others) for name in code_in(row[heading])}


def code_in(text):
    return re.findall(r"`([^`]+)`", text)


def page(name):
    return Page(ROOT / "docs" / f"{name}.md")


README = Page(ROOT / "README.md")
MANUAL = [Page(path) for path in sorted((ROOT / "docs").glob("*.md"))]
PAGES = [README, *MANUAL]
