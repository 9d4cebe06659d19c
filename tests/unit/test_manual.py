"""Pages that are made from the code, or quote it, are current."""

import re

import pytest

from tests.reference_pages import COMMAND, DOCS, pages
from tests.support.service import ROOT
from worker.cli.reference import tables
from worker.contracts.registry import KINDS
from worker.settings.base import Positive, Section


class Inner(Section, frozen=True):
    size: Positive
    """Of <this> | that,
    or `a*b`."""


class Outer(Section, frozen=True):
    by_name: dict[str, Inner] = {}
    """One for each."""


class Undocumented(Section, frozen=True):
    size: int = 1


def test_the_generated_pages_are_current():
    for path, text in pages().items():
        assert path.read_text(encoding="utf-8") == text, f"Run `{COMMAND}`."


def test_a_key_gets_a_row_and_needs_a_string_under_it():
    heading, about, table = tables(Outer, "", "")
    assert (heading, about) == ("## `[by_name.NAME]`\n", "One for each.\n")
    assert table.endswith("| `size` | integer > 0 | required | Of \\<this> \\| that, or `a*b`. |\n")
    with pytest.raises(ValueError, match=r"Undocumented\.size"):
        list(tables(Undocumented, "", ""))


def test_the_page_on_plugins_has_every_kind_and_quotes_the_sample_as_it_is():
    page = (DOCS / "plugins.md").read_text(encoding="utf-8")
    for kind in KINDS:
        assert re.search(rf"`{kind.group.partition('.')[2]}` \| `{kind.base.__name__}`", page)
    files = (ROOT / "tests/sample_plugin").rglob("*")
    sample = "".join(file.read_text() for file in files if file.suffix in (".py", ".toml"))
    quotes = re.findall(r"```(?:python|toml)\n(.*?)```", page, re.S)
    assert quotes
    for quote in quotes:
        assert quote in sample
