"""Every experiment behind the published figures. measure.py runs them, and docs/reproducing.md describes them."""

from typing import NamedTuple

from csslib.ablations import FAST_TRUNK, NEITHER, REMEDIES, STABLE_ABLATIONS
from csslib.config import validate
from csslib.methods import METHODS
from csslib.presets import apply_presets


class Trial(NamedTuple):
    """One run of a study."""

    label: str
    settings: dict  # `data` is a built-in set, or a directory in $CSSLIB_DATA
    illustrated: bool = False  # whether every step is scored, and some masks are kept
    first_step: dict | None = None  # the settings of its step 0, if not its own
    every_step: bool = False  # whether every step is scored


UNDERWATER = {"data": "underwater"}
VOC = {"data": "voc-subset", "task": "15-1"}
CAMVID_NAMES = "sky building pole road pavement tree sign fence car pedestrian bicyclist"
CAMVID = {"data": "camvid", "task": "6-1", "class_names": CAMVID_NAMES.split(), "background": "none", "ignore": 11}
LAPTOP = VOC | {"preset": "laptop"}
NO_WARMUP = {"later_warmup": 0, "prior": 0, "kd_on_new": True, "later_lr": 0.001, "later_iterations": 100}
RIDGE = {"method": "ridge"}
SMALL_RIDGE, SMALL_RIDGE_LABEL = RIDGE | {"size": 224}, "ridge at 224"  # at the other methods' size
LARGE = VOC | {"method": "sgd_kdd_plus", "preset": "large"}
PUBLISHED_METHODS = [
    name for name, method in METHODS.items() if "later_lr" in method.get_used_settings() or method.trains_jointly
]
OUTSIDE = {  # unlabeled images for `recall`, which leaves out those that the data set has
    "underwater": "suim/train/images",
    "voc-subset": "ade-sample/ADEChallengeData2016/images/validation",
}
SEEDS = (0, 1, 2)
TINY = {"backbone": "tiny", "size": 32, "crop": 32, "batch_size": 2, "iterations": 2, "later_iterations": 2}
TINY_DATA = {"data": "shapes", "task": "6-1", "holdout": 0.02, "max_photos": 4}
ILLUSTRATED = ("finetune", "mib", "plop", "sgd_kdd", "sgd_kdd_plus", "joint", "ridge")

SEARCH = UNDERWATER | {"holdout": 0.25, "last_step": 1}
SCALES = (1, 0.1, 10)  # of all a method's loss weights together
NOISE = 1.0  # the gain in mIoU that it takes to move off the default


def with_method(protocol, method):
    return protocol | {"method": method} | ({"outside": OUTSIDE[protocol["data"]]} if method == "recall" else {})


def scaled_weights(method, scale):
    """The method's default loss weights at the vit preset, times `scale`."""
    config = apply_presets(validate({"method": method}), "underwater", METHODS[method])
    return {name: float(f"{weight * scale:.6g}") for name, weight in config.weights.items()}


def search():
    """Only the later step is searched, so a method with a step 0 of its own trains that once, with its defaults."""
    return [
        Trial(
            f"{method} ×{scale}",
            with_method(SEARCH, method) | {"weights": scaled_weights(method, scale)},
            first_step=with_method(SEARCH, method),
        )
        for method in METHODS
        for scale in SCALES
        if scaled_weights(method, 1)
    ]


def chosen(method, searched):
    """The change to the method's settings that its search chose; none until that is complete."""
    scores = {
        scale: record["steps"][-1]["all"]
        for scale in SCALES
        for record in searched
        if (record["method"], record["settings"]["weights"]) == (method, scaled_weights(method, scale))
    }
    best = max(scores, key=lambda scale: scores[scale] - NOISE * (scale != 1)) if len(scores) == len(SCALES) else 1
    return {} if best == 1 else {"weights": scaled_weights(method, best)}


def ablations(protocol):
    """Tables 4 to 6 where the trunk moves enough for distillation to matter; and the losses where it hardly does."""
    losses = {row: STABLE_ABLATIONS["Table 4"][row] for row in ("neither", "KDD", "SGD", "SGD + KDD")}
    return [
        *(
            Trial(f"{table}: {row}", protocol | FAST_TRUNK | changes)
            for table, rows in STABLE_ABLATIONS.items()
            for row, changes in rows.items()
        ),
        *(Trial(f"slow trunk: {row}", protocol | changes) for row, changes in losses.items()),
        Trial("frozen trunk: neither", protocol | NEITHER | {"later_lr": 0}),
    ]


def remedies(protocol):
    return [
        Trial(f"{name}: {side}", protocol | changes)
        for name, pair in REMEDIES.items()
        for side, changes in zip(("without", "with"), pair, strict=True)
    ]


def each_method(protocol, methods):
    return [Trial(method, with_method(protocol, method)) for method in methods]


def studies(searched):
    """Each study's trials, given the records of the search so far."""
    entered = {method: chosen(method, searched) for method in METHODS}
    return {
        "search": search(),
        "leaderboard_underwater": [
            Trial(
                method,
                with_method(UNDERWATER, method) | settings | {"seed": seed},
                illustrated=seed == 0 and method in ILLUSTRATED,
            )
            for method, settings in entered.items()
            for seed in SEEDS
        ]
        + [Trial(SMALL_RIDGE_LABEL, UNDERWATER | SMALL_RIDGE | {"seed": seed}) for seed in SEEDS],
        "leaderboard_voc": [Trial(method, with_method(VOC, method) | settings) for method, settings in entered.items()]
        + [Trial(SMALL_RIDGE_LABEL, VOC | SMALL_RIDGE)],
        "leaderboard_published": each_method(LAPTOP | {"recipe": "published"}, PUBLISHED_METHODS),
        "underwater_ablations": ablations(UNDERWATER),
        "underwater_remedies": remedies(UNDERWATER),
        "voc_remedies": remedies(VOC),
        "voc_vit": [
            *(Trial("sgd_kdd", VOC | other) for other in ({"task": "15-5"}, {"task": "10-1"}, {"order": "B"})),
            *each_method(CAMVID, ["sgd_kdd", "joint"]),
        ],
        "voc_methods": [
            *each_method(LAPTOP, ["mib", "plop", "sgd_kdd", "sgd_kdd_plus", "joint"]),
            Trial("sgd_kdd, no warm-up", LAPTOP | NO_WARMUP),
        ],
        "voc_large": [
            Trial("sgd_kdd_plus", LARGE),
            Trial("sgd_kdd_plus DINOv2-B", LARGE | {"backbone": "vit_base_patch14_dinov2.lvd142m"}),
        ],
        "voc_ridge": [
            *(Trial("ridge", protocol | RIDGE) for protocol in (VOC | {"task": "10-1"}, VOC | {"order": "B"}, CAMVID)),
            *(Trial("ridge, one step", protocol | RIDGE | {"task": None}) for protocol in (VOC, CAMVID)),
            Trial("ridge DINOv2-B", VOC | RIDGE | {"backbone": "vit_base_patch14_dinov2.lvd142m"}),
        ],
    }


def shrink_trial(trial):
    """The trial with the tiny backbone, on `shapes`, for a few iterations."""
    kept = {name: value for name, value in trial.settings.items() if name in ("method", "rc", "weights", "pooling")}
    settings = TINY | TINY_DATA | kept | {"recipe": trial.settings.get("recipe", "stable")}
    used = METHODS[settings["method"]].get_used_settings()
    return trial._replace(settings={name: value for name, value in settings.items() if name in used}, first_step=None)
