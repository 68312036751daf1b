"""The manual names all that there is, and its links lead somewhere."""

import re
import runpy

import pytest

from packtune.cli.first_spec import first_spec
from packtune.search_spaces.schema.spec import KEYS, Section
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_parameter_reference_is_what_the_declarations_say():
    page = runpy.run_path(ROOT / "docs" / "write_parameters.py")["page"]()
    assert (ROOT / "docs" / "reference" / "parameters.md").read_text() == page, "run `make docs`"


def test_the_spec_reference_names_every_key():
    reference = (ROOT / "docs" / "reference" / "spec.md").read_text()
    nested = [name for section in Section.__subclasses__() for name in section.model_fields]
    assert [
        n for n in (*KEYS, *nested) if f"`{n}`" not in reference and f".{n}`" not in reference
    ] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_the_readme_shows_what_init_prints():
    assert first_spec("Acrobot-v1", "PPO") in (ROOT / "README.md").read_text()


def test_the_extending_page_shows_the_algorithm_that_is_tested():
    page = (ROOT / "docs" / "internals" / "extending.md").read_text()
    source = (ROOT / "tests" / "extending" / "reinforce.py").read_text()
    for definition in source.split("\n\n\n")[1:]:
        assert definition.strip() in page
