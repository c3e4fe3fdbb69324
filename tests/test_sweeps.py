import pytest

import csslib
from csslib import results
from csslib.errors import UserError
from csslib.runs import records
from csslib.runtime.progress import log
from csslib.sweeps import expand


def test_lists_are_swept_except_for_list_valued_settings():
    assert len(expand({"method": "mib, plop", "seed": "[0,1,2]", "kernels": (8, 4, 2), "order": [2, 1]})) == 6
    assert expand({"method": ["mib", "sgd_kdd"], "pooling": "max,group"}) == [
        {"method": "mib"},
        {"method": "sgd_kdd", "pooling": "max"},
        {"method": "sgd_kdd", "pooling": "group"},
    ]
    assert [settings["kernels"] for settings in expand({"kernels": [(8, 4, 2), (2, 2, 2)]})] == [(8, 4, 2), (2, 2, 2)]


def test_step_0_is_trained_once_a_failure_stops_nothing_and_a_rerun_trains_nothing(tiny, tmp_path, trained_steps):
    settings = tiny | {"method": ["finetune", "mib"], "seed": [0, 1], "task": ["9-1", "3-1"], "out": tmp_path}
    swept = csslib.sweep(**settings)
    assert (len(swept.runs), len(swept.failures), trained_steps.count(0), trained_steps.count(1)) == (4, 4, 2, 4)
    assert list(results.table(swept.records())["3-1"].seeds) == ["2", "2"]
    assert csslib.sweep(**settings).records() == swept.records() and len(trained_steps) == 6


def test_each_line_of_the_log_names_its_run(tiny_for, tmp_path, caplog):
    settings = tiny_for("finetune", task=None) | {"seed": [0, 1], "out": tmp_path}
    swept = csslib.sweep({"100%": {}, "broken": {"task": "9-1"}}, **settings)
    assert (swept.names, swept.labels) == (["100% seed=0", "100% seed=1"], ["100%"] * 2)
    for name, start in (("100%", "Training finished"), ("broken", "Failed: ")):
        assert all(f"[{name} seed={seed}] {start}" in caplog.text for seed in (0, 1))
    assert all(line.startswith("[") for line in caplog.messages) and "UserError" not in caplog.text and not log.prefix
    with pytest.raises(UserError, match="2 of the sweep's runs failed:\n.*9-1"):
        swept.raise_failures()


def test_out_that_holds_a_single_run_is_rejected(tiny, trained, snapshot):
    before = snapshot(trained.path)
    with pytest.raises(UserError, match="holds a single run"):
        csslib.sweep(**tiny, seed=[0, 1], out=trained.path, overwrite=True)
    assert snapshot(trained.path) == before


@pytest.mark.slow
def test_parallel_jobs_give_the_same_runs(tiny_for, tmp_path):
    settings = tiny_for("ridge", task=None) | {"seed": [0, 1]}
    serial, parallel = (csslib.sweep(**settings, jobs=jobs, out=tmp_path / str(jobs)) for jobs in (1, 2))
    assert parallel.names == serial.names == ["seed=0", "seed=1"]
    for actual, expected in zip(parallel.runs, serial.runs, strict=True):
        assert actual.steps[0]["iou"] == pytest.approx(expected.steps[0]["iou"], abs=0.1)


def test_misspelled_method_fails_before_any_training(tiny, tmp_path):
    with pytest.raises(UserError, match="Did you mean 'plop'"):
        csslib.sweep(**tiny, method=["mib", "plopp"], out=tmp_path / "runs")
    assert not (tmp_path / "runs").exists()


def test_out_expands_the_home_directory_and_survives_an_upgrade(tiny_for, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))  # Windows reads this one
    settings = tiny_for("ridge", task=None) | {"seed": [0, 1], "out": "~/runs"}
    swept = csslib.sweep(**settings)
    assert [run.path.parent for run in swept.runs] == [tmp_path / "runs"] * 2
    monkeypatch.setattr(records, "compute_library_digest", lambda method: "newer")
    assert [run.path for run in csslib.sweep(**settings).runs] == [run.path for run in swept.runs]
    assert {run.record["library"] for run in csslib.sweep(**settings, overwrite=True).runs} == {"newer"}
