import csv
import io
import shutil

import pytest

import csslib
from csslib import results, viz
from csslib.errors import UserError
from csslib.tools.predict import write_predictions

MARKUP_NAMES = ["<b>", "$x^$", "=1+1", "a_b%", "../x"]


def make_record(seed, score):
    step = {"step": 0, "old": score, "new": None, "all": score}
    return {"label": "mib", "task": "15-1", "setting": "disjoint", "seed": seed, "steps": [step]}


def test_seeds_give_a_mean_and_a_standard_deviation():
    assert results.table([make_record(0, 40), make_record(1, 44)]).loc["mib", "15-1 disjoint"].tolist() == [
        "42.0 ± 2.8",
        "–",
        "42.0 ± 2.8",
        "2",
    ]
    with pytest.raises(UserError, match="share a cell"):
        results.table([make_record(0, 40), make_record(0, 44)])


def test_the_paper_s_numbers_are_marked_as_quoted():
    table = results.quoted(1)
    assert "quoted" in table.index.name and table.loc["SGD + KDD", "15-1"].tolist() == [73.92, 28.37, 63.08]
    assert table.isna().any(axis=None) and "nan" not in results.as_printed(1).to_string().lower()


def test_class_names_with_markup_are_escaped(tiny_for, write_dataset, tmp_path):
    data = write_dataset({shape: (shape, name) for shape, name in enumerate(MARKUP_NAMES, 1)})
    run = csslib.train(**tiny_for("ridge", data=data, task="3-2"), out=tmp_path / "deep" / "run")
    assert list(run.iou)[1:] == MARKUP_NAMES
    assert "&lt;b&gt;" in run._repr_html_() and "<b>" not in run._repr_html_()
    table, dataset = run.iou.T.rename_axis("class"), csslib.plan(data=data).dataset
    assert [row[0] for row in csv.reader(io.StringIO(results.to_csv(table)))][2:] == [
        "<b>",
        "$x^$",
        "'=1+1",
        "a_b%",
        "../x",
    ]
    assert all(text in results.to_latex(table) for text in (r"\textless{}b", r"\$x\textasciicircum \$", r"a\_b\%"))
    assert r"\<b\>" in results.to_markdown(table) and r"\$x^\$" in results.to_markdown(table)
    for figure in (
        viz.forgetting_map([run]),
        viz.bars(table, "IoU"),
        viz.predictions_by_step({"": run}, dataset, dataset.val),
    ):
        assert figure._repr_png_().startswith(b"\x89PNG")  # "$x^$" is not valid TeX, and would raise
    write_predictions(csslib.load(run), data / "images", tmp_path / "deep" / "out")
    assert {path.name for path in tmp_path.glob("*/*")} == {"run", "out"}


def test_the_background_is_shown_under_any_name_and_only_where_there_is_one(tiny_for, write_dataset, tmp_path):
    data = write_dataset({1: (1, "disc"), 2: (2, "square")}, rest=(0, "soil"))
    run, without = (
        csslib.train(**tiny_for("ridge", data=data, task="1-1"), background=name, out=tmp_path / name)
        for name in ("soil", "none")
    )
    assert list(run.scores.background) == list(run.iou.soil) == list(results.as_frame([run]).background)
    assert results.table([run], columns=None).background.item() == f"{run.iou.soil[1]:.1f}"
    assert "background" not in [*without.table(), *results.table([without], columns=None)]
    assert [len(viz.miou_curves([one]).axes[0]) for one in (run, without)] == [4, 3]
    stored = results.as_frame(results.measured("voc_vit")).query("final")
    assert list(stored.background.isna()) == list(stored.data == "camvid")


@pytest.mark.parametrize(
    ("change", "suffix"),
    [({"size": 48}, "size=48"), ({"order": "1,3,2,4"}, "order 1 3 2 4"), ({"task": "3-1"}, "3-1"), ({}, "data=")],
)
def test_only_runs_that_differ_in_seed_alone_are_averaged(tiny_for, write_dataset, change, suffix):
    common = tiny_for("ridge", order="1,2,3,4")
    change = change or {"data": write_dataset({shape: (shape, str(shape)) for shape in (1, 2, 3, 4)}, seed="b")}
    runs = [csslib.train(**common, seed=0), csslib.train(**common, seed=1), csslib.train(**common | change, seed=2)]
    for rows in (["label"], ["backbone", "recipe"]):
        assert list(results.table(runs, rows, columns=None).seeds) == ["2", "1"]
    assert suffix in results.table(runs).to_string()
    curves = [line.get_label() for line in viz.miou_curves(runs).axes[0, 0].lines]
    assert len(curves) == 2 and suffix in curves[1] and len(viz.accuracy_against_time(runs).axes.collections) == 2
    with pytest.raises(UserError, match="differ in more than their seed"):
        viz.forgetting_map(runs)


def test_seeds_with_a_base_each_share_a_cell(tiny_for, tmp_path):
    runs = []
    for seed in (0, 1):
        base = csslib.train(**tiny_for("ridge", seed=seed, last_step=0))
        runs.append(csslib.train(**tiny_for("ridge", seed=seed), base=base.path))
    assert list(results.table(runs, columns=None).seeds) == ["2"]


def test_an_unfinished_run_is_never_final(tiny_for, tmp_path):
    finished = csslib.train(**tiny_for("ridge"))
    stopped = csslib.train(**tiny_for("ridge", seed=1), last_step=0, out=tmp_path)
    table = results.table([tmp_path, finished], columns=None)
    assert table["all"].to_dict() == {"ridge (stopped after step 0)": "–", "ridge": f"{finished.steps[-1]['all']:.1f}"}
    assert not results.as_frame([stopped]).final.any() and "unfinished" in repr(stopped)
    assert len(viz.accuracy_against_time([stopped, finished]).axes.collections) == 1


def test_every_source_type_gives_the_same_record(trained):
    forms = [trained, trained.path, str(trained.path), [str(trained.path)], iter([trained])]
    (record,) = results.load_records(trained)
    assert record.items() >= trained.as_record().items()
    assert all(results.load_records(form) == [record] for form in (*forms, record))


def test_a_sweep_directory_gives_its_runs_and_no_shared_step_0(tiny_for, tmp_path):
    swept = csslib.sweep(**tiny_for("mib", task="3-1", later_lr=[0.01, 0.02]), out=tmp_path)
    assert len(list(tmp_path.glob("*/config.json"))) == 3
    shutil.copytree(swept.runs[0].path, tmp_path / "trained-again")
    for form in (tmp_path, str(tmp_path), [path for path in tmp_path.iterdir() if path.name != "trained-again"], swept):
        table = results.table(form, columns=None).sort_index()
        assert [("mib" in name, "later_lr=0.02" in name) for name in table.index] == [(True, False), (True, True)]
        assert list(table.seeds) == ["1", "1"]
    assert results.save(table, tmp_path / "tables") == sorted((tmp_path / "tables").iterdir())
    assert (tmp_path / "tables" / "table.md").read_text(encoding="utf-8") == results.to_markdown(table)
    for path in (tmp_path / "tables", tmp_path / "missing"):
        with pytest.raises(UserError, match="is not a run directory"):
            results.table(path)


def test_a_run_and_its_edit_both_keep_their_scores(trained, tmp_path):
    renamed = csslib.edit(trained, rename={"disc": "ring"}, out=tmp_path / "renamed")
    reduced = csslib.edit(trained, remove=["disc"], out=tmp_path / "reduced")
    score = f"{trained.steps[-1]['all']:.1f}"
    table = results.table([trained, renamed], columns=None)
    assert table["all"].to_dict() == {"sgd_kdd": score, "sgd_kdd, edited": score}
    table = results.table([trained, renamed, reduced], columns=None)
    assert list(table["all"]) == [score, score, "–"] and "stopped" not in table.to_string()


def test_labels_from_a_sweep_directory_name_every_specified_setting_that_differs(tiny_for, tmp_path):
    variants = {"SGD": {}, "PLOP": {"pooling": "strip", "distance": "plain", "later_lr": 0.02}}
    csslib.sweep(variants, **tiny_for("sgd_kdd", task="3-1"), out=tmp_path)
    label = max(results.table(tmp_path).index, key=len)
    assert all(setting in label for setting in ("pooling=strip", "distance=plain", "later_lr=0.02"))
    assert "later_classifier_lr" not in label  # it differs too, but is derived from later_lr
    strip = next(run for run in results.load_records(tmp_path) if "pooling" in run["given"])
    mib = csslib.train(**tiny_for("mib", task="3-1"))
    assert "pooling=strip" in results.table([strip, mib]).index[0]


def test_a_run_directory_that_contains_other_runs_gives_them_all(trained, tiny_for, tmp_path):
    directory = shutil.copytree(trained.path, tmp_path / "run")
    shutil.copytree(csslib.train(**tiny_for("ridge")).path, directory / "inner")
    assert sorted(results.as_frame(directory).query("final").method) == ["ridge", "sgd_kdd"]


def test_a_misspelled_study_is_named():
    with pytest.raises(UserError, match="Did you mean 'voc_vit'"):
        results.measured("voc-vit")
