"""The manual's tables and links are true."""

import dataclasses
import functools
import re

import pytest

from simple_rl.config import parsing
from simple_rl.config.binding import Builder
from simple_rl.run.settings import CONFIGURABLES, KNOWN
from tests.docs.pages import PAGES, tables
from tests.support import ROOT

TABLES = {
    header[0].strip("`."): (header, rows)
    for page in PAGES
    for header, rows in tables(page)
    if re.fullmatch(r"`[\w/]+\.`", header[0])
}


def quoted(cell):
    return re.findall("`(.*?)`", cell)


@functools.cache
def in_force(owner, column):
    builder = Builder(parsing.read(quoted(column)), KNOWN)
    builder.build(parsing.Reference(owner, call=True))
    return builder.in_force


@pytest.mark.parametrize("owner", TABLES)
def test_a_table_of_settings_gives_the_values_in_force(owner):
    header, rows = TABLES[owner]
    assert header[1:-1]
    for names, *cells, _ in rows:
        shown = None
        for column, cell in zip(header[1:-1], cells, strict=True):
            shown = quoted(cell) or shown
            assert shown == [in_force(owner, column)[f"{owner}.{x}"] for x in quoted(names)]


@pytest.mark.parametrize("settings", CONFIGURABLES)
def test_every_setting_is_in_a_table(settings):
    [rows] = [x[1] for owner, x in TABLES.items() if owner.split("/")[-1] == settings.__name__]
    plain = {x.name for x in dataclasses.fields(settings) if "reference" not in x.metadata}
    assert plain <= {name for row in rows for name in quoted(row[0])}


@pytest.mark.parametrize("page", [*PAGES.values(), ROOT / "CHANGELOG.md"], ids=lambda x: x.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            titles = re.findall("(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in titles]
