import pytest
from hypothesis import given
from hypothesis import strategies as st

from csslib import ablations, results
from csslib.errors import UserError


def make_record(method, score, seed=0, label=None, task="4-1", memory=None, **conditions):
    steps = [{"step": step, "old": score, "new": score, "all": score, "cpu_seconds": 30} for step in (0, 1)]
    steps[0] |= {"classes": ["reef"]}
    steps = [step | {"iou": {"water": 90}} for step in steps]
    description = {"task": task, "setting": "overlapped", "recipe": "stable", "conditions": {"data": "a"} | conditions}
    measures = {"steps": steps, "token_seconds": 30, "memory_bytes": memory or {"class_means": 10**6}}
    return {"label": label or method, "method": method, "seed": seed} | description | measures


def test_methods_are_ranked_and_those_with_an_advantage_are_not():
    scores = {"mib": 60, "plop": 50, "sgd_kdd": 60.5, "exemplars": 70, "joint": 80, "finetune": 8}
    runs = [*(make_record(*pair) for pair in scores.items()), make_record("ridge", 75, size=336)]
    board = results.leaderboard(runs, spread=1)
    assert board.loc["ranked", "rank"].to_dict() == {"sgd_kdd": "1=", "mib": "1=", "plop": "3"}
    assert [list(board.loc[group].index) for group in ("unranked", "baselines")] == [
        ["ridge", "exemplars"],
        ["joint", "finetune"],
    ]
    assert board.loc[("ranked", "mib"), ["% of joint", "minutes", "stores"]].tolist() == ["75", "1.5", "nothing"]
    verdict = results.verdict(runs, 1)
    assert verdict.startswith("sgd_kdd is best")
    assert all(part in verdict for part in ("60.5", "0.5 above mib", "ties with 1 other", "ridge", "75.0"))
    assert "no method ties" in results.verdict(runs, 0.2)


def test_equal_printed_scores_have_equal_ranks():
    scores = {"a": 73.5, "b": 73.04, "c": 72.96}
    board = results.leaderboard([make_record(*pair) for pair in scores.items()], spread=0.5)
    assert board[["rank", "all"]].to_numpy().tolist()[1:] == [["1=", "73.0"]] * 2


def test_gaussians_count_as_stored_only_where_they_are_replayed():
    runs = [
        make_record("sgd_kdd_plus", 1, replay=6),
        make_record("sdr", 2, memory={"class_means": 10**6, "sums": 2000}),
    ]
    assert list(results.leaderboard(runs).stores) == ["prototypes, 2 kB", "Gaussians, 1.0 MB"]


def test_a_seed_that_only_some_methods_have_sets_the_spread_but_not_the_order():
    runs = [make_record("mib", 60), make_record("mib", 64, seed=1), make_record("plop", 61)]
    assert results.seed_spread(runs) == 4
    assert results.leaderboard(runs).loc["ranked", ["rank", "all"]].to_numpy().tolist() == [
        ["1=", "61.0"],
        ["1=", "60.0"],
    ]


@pytest.mark.parametrize(
    ("other", "message"),
    [({"task": "3-1"}, "one task"), ({"data": "b"}, "one data set"), ({"seed": 1}, "no seed in common")],
)
def test_incomparable_runs_are_not_ranked(other, message):
    with pytest.raises(UserError, match=message):
        results.leaderboard([make_record("mib", 60), make_record("plop", 50, **other)])


@given(st.lists(st.integers(0, 30), min_size=2, max_size=6), st.integers(0, 5))
def test_methods_share_a_rank_only_within_the_spread(scores, spread):
    board = results.leaderboard([make_record(f"m{index}", score) for index, score in enumerate(scores)], spread)
    shown = board["all"].astype(float)
    assert list(shown) == sorted(scores, reverse=True)
    ranks = shown.groupby(board["rank"], sort=False)
    assert (ranks.max() - ranks.min() <= spread).all() and (ranks.max().diff().dropna() < -spread).all()


def test_ablations_stand_beside_the_paper_s_with_no_gap_left_as_nan():
    runs = [make_record("sgd_kdd", 55, label="Table 4: neither"), make_record("sgd_kdd", 59, label="Table 4: SGD")]
    table = ablations.beside_the_paper(4, runs)[[("ours, measured", "all"), ("paper, quoted", "all")]]
    assert table.loc[["neither", "SGD", "RCN"]].to_numpy().tolist() == [
        ["55.0", "–"],
        ["59.0", "62.03"],
        ["not run", "59.64"],
    ]
    assert ablations.final_scores("Table 4", runs).to_dict() == {"neither": 55, "SGD": 59}


def test_a_remedy_is_shown_only_with_its_row_without():
    scores = {"replay: without": 60, "replay: with": 63, "warm-up: with": 60}
    table = ablations.remedy_table([make_record("sgd_kdd", score, label=label) for label, score in scores.items()])
    assert table["gain"].to_dict("index") == {"replay": {"all": 3, "old": 3, "new": 3, "background": 0}}
