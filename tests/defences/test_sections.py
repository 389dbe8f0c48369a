from pathlib import Path

import pytest

import seawall
from seawall.defences.catalogue import find_section
from seawall.report.pages import audit_page

STORED = Path(__file__).parents[1] / "stored/0.1.0"


@pytest.mark.parametrize(
    ("name", "heading"), [("ecoc-indadvt", "ECOC: wrong bits per image"), ("sodef", "Stability of the ODE")]
)
def test_a_report_has_the_section_of_its_defence(name, heading):
    result = seawall.load_audit(STORED / name / "audit")
    assert f"<h3>{heading}</h3>" in audit_page(result, find_section)
    assert heading not in audit_page(result, lambda name: None)


@pytest.mark.parametrize("key", ["training", "baselines", "catalogue", "..cli", "ecoc.model"])
def test_a_stored_key_reaches_nothing_but_a_defences_section(key):
    assert find_section(key) is None
