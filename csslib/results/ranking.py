"""The leaderboard: methods on one task, ranked by their final mIoU."""

import pandas as pd

from csslib.errors import UserError
from csslib.methods import METHODS, Method
from csslib.methods.plugins import STATISTICS
from csslib.metrics import SCORES
from csslib.results.records import Record, Source, build_named_frame
from csslib.results.tables import format_mean_std

RANKED = "ranked"
UNRANKED = "unranked"
BASELINES = "baselines"


def leaderboard(runs: Source, spread: float | None = None) -> pd.DataFrame:
    """Rank methods by their final mIoU, averaged over the seeds that every method has.

    Args:
        runs: Runs of one task on one data set.
        spread: A method shares a rank if it is within this many points of that rank's best, to one decimal place.
            By default, `seed_spread(runs)`.

    Returns:
        One row per method, in three groups: "ranked"; "unranked", for methods that train on extra images or have
        a different backbone or input size; and "baselines", for `joint` and `finetune`.
    """
    final = _select_comparable(runs)
    spread = seed_spread(runs) if spread is None else spread
    methods = final.groupby("name", sort=False)
    means = methods["all"].mean()
    board = methods[[name for name in SCORES if name in final]].agg(format_mean_std)
    if (final.method == "joint").any():
        board["% of joint"] = (100 * means / final.query("method == 'joint'")["all"].mean()).map("{:.0f}".format)
    board["minutes"] = methods.minutes.mean().map("{:.1f}".format).replace("nan", "–")
    board["stores"] = pd.Series({name: _describe_stored_state(dict(rows.iloc[0])) for name, rows in methods})
    board["seeds"] = methods.size()
    groups = _assign_groups(final)
    sections = {}
    for group in (RANKED, UNRANKED, BASELINES):
        scores = means[groups == group].sort_values(ascending=False, kind="stable")
        sections[group] = board.loc[scores.index]
        sections[group].insert(0, "rank", _assign_ranks(scores, spread) if group == RANKED else "")
    return pd.concat(sections, names=["group", "method"])


def verdict(runs: Source, spread: float | None = None) -> str:
    """Summarize `leaderboard(runs, spread)`: the best method, its margin, and whether that is a tie."""
    spread = seed_spread(runs) if spread is None else spread
    final = _select_comparable(runs)
    scores = final.groupby("name")["all"].mean().sort_values(ascending=False, kind="stable")
    groups = _assign_groups(final)
    ranked = scores[groups == RANKED]
    unranked = scores[groups == UNRANKED]
    if len(ranked) < 2:
        raise UserError(f"A verdict needs two ranked methods, but `runs` has {len(ranked)}.")
    (best, best_score), (second, second_score) = ranked.head(2).items()
    text = f"{best} is best, with {best_score:.1f} mIoU, {best_score - second_score:.1f} above {second}."
    if spread:
        tie_count = _assign_ranks(ranked, spread)[1:].count("1=")
        outcome = f"it ties with {tie_count} other{'s' * (tie_count > 1)}" if tie_count else "no method ties with it"
        text += f" Gaps up to {spread:.1f} count as ties, so {outcome}."
    if unranked.max() > best_score:
        text += f" {unranked.idxmax()}, which is unranked, scores higher: {unranked.max():.1f}."
    return text


def seed_spread(runs: Source) -> float:
    """Return the range of the final mIoU over seeds, averaged over the methods that have several; 0 if none has."""
    scores = build_named_frame(runs).query("final").groupby("name")["all"]
    ranges = (scores.max() - scores.min())[scores.count() > 1]
    return float(ranges.mean()) if len(ranges) else 0.0


def _describe_stored_state(record: Record) -> str:
    """Name what the method needs in the next step besides its model, with its size if that was measured."""
    description = METHODS.get(record["method"], Method).stored_state
    if not isinstance(sizes := record.get("memory_bytes"), dict):
        return description or "–"
    # Gradient runs write the Gaussians for `extend`, but few methods read them.
    reads_gaussians = description == "Gaussians" or record["conditions"].get("replay")
    byte_count = sum(size for name, size in sizes.items() if reads_gaussians or name not in STATISTICS)
    if not byte_count:
        return description or "nothing"
    size = f"{byte_count / 1e6:.1f} MB" if byte_count >= 1e5 else f"{byte_count / 1e3:.0f} kB"
    return f"{description}, {size}" if description else size


def _select_comparable(runs: Source) -> pd.DataFrame:
    """Return the last step of each scored, finished run whose seed every method has: step 0 depends on the seed."""
    final = build_named_frame(runs).query("final").dropna(subset="all")
    if final.protocol.nunique() != 1:
        raise UserError("A leaderboard needs finished runs of one task on one data set. `results.table` takes any.")
    if final.duplicated(["name", "seed"]).any():
        raise UserError("Some runs are given twice, with the same settings and seed.")
    if not (seeds := set.intersection(*(set(rows.seed) for _, rows in final.groupby("name")))):
        raise UserError("These methods have no seed in common, so they cannot be ranked. `results.table` takes any.")
    return final[final.seed.isin(seeds)]


def _assign_groups(final: pd.DataFrame) -> pd.Series:
    """Map each name to its group. The reference backbone and input size are those that most methods have."""
    first = final.groupby("name", sort=False).first()
    networks = first.conditions.map(lambda conditions: f"{conditions.get('backbone')} {conditions.get('size')}")
    needs_extra_images = first.method.map(lambda name: METHODS.get(name, Method).needs_extra_images)
    is_unranked = needs_extra_images | (networks != networks.mode()[0])
    return is_unranked.map({True: UNRANKED, False: RANKED}).mask(first.method.isin(["joint", "finetune"]), BASELINES)


def _assign_ranks(scores: pd.Series, spread: float) -> list[str]:
    """Rank descending `scores` as 1, 2=, 2=, 4. They are compared as printed, so equal cells have equal ranks."""
    printed = [round(float(score), 1) for score in scores]
    leaders: list[int] = []
    for index, score in enumerate(printed):
        is_tie = index > 0 and round(printed[leaders[-1]] - score, 1) <= round(spread, 1)
        leaders.append(leaders[-1] if is_tie else index)
    return [f"{leader + 1}{'=' * (leaders.count(leader) > 1)}" for leader in leaders]
