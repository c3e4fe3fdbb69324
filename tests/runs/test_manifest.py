"""What a run records and logs about its data."""

from dataclasses import replace

import pytest

import csslib
from csslib.runs.records import build_plan_manifest, log_notes


@pytest.mark.parametrize("kind", ["folder", "underwater", "voc", "ade"])
def test_every_note_is_logged_and_only_the_paper_s_data_has_departures(tiny, caplog, kind):
    plan = csslib.plan(**tiny, tile=False)
    manifest = build_plan_manifest(replace(plan, dataset=replace(plan.dataset, kind=kind, notes=["No SBD masks"])))
    log_notes(manifest["data"])
    assert caplog.messages == ["No SBD masks"]
    assert any(line.startswith("backbone: tiny") for line in manifest["departures"]) == (kind in ("voc", "ade"))
    assert bool(manifest["departures"]) == (kind in ("voc", "ade"))
