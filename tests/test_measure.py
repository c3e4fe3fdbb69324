"""figures/measure.py and its studies."""

import importlib
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import csslib
from csslib import results
from csslib.runs import records
from csslib.runs.config_resolution import parse_settings


@pytest.fixture
def studies(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "figures")
    return importlib.import_module("studies")


@pytest.fixture
def measure(studies, tmp_path, monkeypatch, capsys):
    """Runs the command on a study of these trials. Gives the labels that were trained, and all records by label."""
    script = importlib.import_module("measure")
    monkeypatch.setattr(script.torch, "set_num_threads", lambda count: None)
    monkeypatch.setattr(script.log, "setLevel", lambda level: None)

    def run(trials, *more, status=0):
        monkeypatch.setattr(script, "studies", lambda searched: {"small": trials})
        monkeypatch.setattr(sys, "argv", ["", "small", f"--runs={tmp_path}/runs", f"--into={tmp_path}", *more])
        assert script.main() == status
        trained = [line.split()[0] for line in capsys.readouterr().out.splitlines() if " seed " in line]
        return trained, {one["label"]: one for one in json.loads((tmp_path / "small.json").read_text())["records"]}

    return run


def test_a_study_is_measured_again_only_after_a_change(measure, studies, tiny_for, monkeypatch):
    trials = [studies.Trial("ridge", tiny_for("ridge", task=None))]
    assert [measure(trials)[0], measure(trials)[0]] == [["ridge"], []]
    monkeypatch.setattr(records, "compute_library_digest", lambda method: "newer")
    assert [measure(trials, "--keep")[0], measure(trials)[0], measure(trials)[0]] == [[], ["ridge"], []]
    assert len(results.as_frame(measure(trials)[1].values())) == 1


def test_a_record_has_the_scores_that_train_gives(measure, studies, tiny_for, tmp_path):
    trials = [
        studies.Trial("mib", tiny_for("mib"), illustrated=True),
        studies.Trial("plop", tiny_for("plop")),
        studies.Trial("again", tiny_for("plop", seed=0)),
        studies.Trial("refused", tiny_for("plop", task="9-9")),
    ]
    assert measure(trials, "--only", "mib")[0] == ["mib"]
    trained, stored = measure(trials, status=1)
    assert trained == ["plop"] and list(stored) == ["again", "mib", "plop"]
    assert len([path for path in (tmp_path / "runs").iterdir() if path.is_dir()]) == 1  # the shared step 0
    for method, scored in (("mib", [0, 1, 2]), ("plop", [0, 2])):
        recorded = {step["step"]: step["iou"] for step in stored[method]["steps"] if step["all"] is not None}
        expected = csslib.train(**tiny_for(method)).steps
        assert recorded == {step: pytest.approx(expected[step]["iou"], abs=0.01) for step in scored}
    assert np.array(Image.open(tmp_path / "masks" / "mib.png")).shape == (120, 160 * len(stored["mib"]["masks"]))


@pytest.mark.parametrize("method", ["joint", "imprint", "sdr"])
def test_methods_with_steps_of_another_kind_are_measured_too(measure, studies, tiny_for, method):
    trained, stored = measure([studies.Trial(method, tiny_for(method), illustrated=True)])
    assert trained == [method] and stored[method]["masks"] and stored[method]["steps"][-1]["all"] > 0


@pytest.mark.parametrize(("scores", "scale"), [((60, 60.9, 55), 1), ((60, 61.5, 62), 10), ((60, 61.5), 1)])
def test_the_search_leaves_the_default_only_for_a_gain_beyond_noise(studies, scores, scale):
    trials = [trial for trial in studies.search() if trial.settings["method"] == "mib"]
    searched = [
        {"method": "mib", "settings": trial.settings, "steps": [{"all": score}]}
        for trial, score in zip(trials, scores, strict=False)
    ]
    assert studies.chosen("mib", searched) == ({} if scale == 1 else {"weights": studies.scaled_weights("mib", scale)})


def test_every_trial_has_valid_settings(studies):
    for trials in studies.studies(results.measured("search")).values():
        assert trials and all(parse_settings(trial.settings) for trial in trials)


def test_table_4_s_rows_have_their_best_weights_and_differ_only_in_the_feature_loss(studies):
    published = importlib.import_module("published_studies")
    for trials in published.build_published_studies(results.measured).values():
        assert trials and all(parse_settings(trial.settings) for trial in trials)
    rows = published.select_rows(results.measured)
    table = [rows[pooling + suffix] for pooling in published.POOLINGS for suffix in ("", " + KDD")]
    assert {(row["method"], row["rc"], row["weights"]["kd"]) for row in table} == {("sgd_kdd", True, 100)}
    records = [{"label": f"SGD: {scale}", "steps": [{"all": score}]} for scale, score in ((0.03, 4), (0.3, 5), (3, 1))]
    assert published.select_rows(lambda study: records)["SGD"]["weights"]["sgd"] == 0.015
    assert "SGD" not in published.select_rows(lambda study: records[:2])
