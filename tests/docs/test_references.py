"""The generated pages of docs/ match the code."""

import runpy
from pathlib import Path

import pytest

from forecheck import Options

DOCS = Path(__file__).parents[2] / "docs"
PAGES = runpy.run_path(str(DOCS / "make_references.py"))["PAGES"]


@pytest.mark.parametrize("name", PAGES)
def test_a_generated_page_is_up_to_date(name):
    assert (DOCS / name).read_text("utf-8") == PAGES[name](), "Run: python docs/make_references.py"


def test_an_option_without_a_description_is_refused(monkeypatch):
    monkeypatch.setattr(Options, "__optional_keys__", Options.__optional_keys__ | {"new_option"})
    with pytest.raises(ValueError, match="new_option"):
        PAGES["options.md"]()
