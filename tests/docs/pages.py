"""Reads the manual."""

import re

from tests.support import ROOT

PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(page):
    """The language and the text of each block of code."""
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```$", PAGES[page].read_text())


def tables(page):
    """Each as its header and its rows, in cells."""
    for table in re.findall(r"(?m)(?:^\|.*\n)+", PAGES[page].read_text()):
        header, _, *rows = ([x.strip() for x in row.split("|")[1:-1]] for row in table.splitlines())
        yield header, rows
