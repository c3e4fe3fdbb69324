"""The paper's Table 4 under its own recipe: a CamVid trial for two CPU cores, and the VOC subset for a GPU."""

from studies import CAMVID, SEEDS, VOC, Trial

PUBLISHED = {"recipe": "published", "epochs": 1000, "class_statistics": False}  # the iteration limits end each step
CAMVID_ORDER = "sky building pole pavement sign fence car pedestrian bicyclist tree road"
CAMVID_TRIAL = (
    CAMVID
    | PUBLISHED
    | {
        "task": "9-1",
        "order": CAMVID_ORDER.split(),
        "preset": "laptop",
        "tile": False,
        "size": 128,
        "crop": 128,
        "batch_size": 6,
        "iterations": 350,
        "later_iterations": 20,
        "later_lr": 0.01,
    }
)
VOC_TRIAL = (
    VOC
    | PUBLISHED
    | {
        "preset": "paper",
        "backbone": "resnet50",
        "size": 256,
        "crop": 256,
        "loss_stride": 2,
        "batch_size": 16,
        "iterations": 1500,
        "later_iterations": 250,
        "lr": 0.02,
        "encoder_lr": 0.002,
        "later_lr": 0.002,
        "compile": False,
        "workers": 2,
    }
)
HELD_OUT = {"holdout": 0.15}
POOLINGS = {"PLOP": ("strip", 0.01), "RCN": ("spatial_channel", 0.01), "SGD": ("group", 0.05)}  # and initial weights
KD_10_ROWS = {"PLOP", "SGD + KDD"}
SCALES = (0.03, 0.3, 3)  # of a row's initial weights


def build_table_row(pooling, pooling_weight, kdd_weight=0):
    """`sgd_kdd` on RCIL's base: the RC module, and MiB's distillation at weight 100."""
    weights = {"kd": 100, "sgd": round(pooling_weight, 8), "kdd": kdd_weight}
    return {"method": "sgd_kdd", "rc": True, "weights": weights, "pooling": pooling}


def select_best(label, candidates, records):
    """The candidate with the highest mIoU among the search's records for `label`; None until all are measured."""
    scores = {record["label"]: record["steps"][-1]["all"] for record in records}
    if not candidates or any(f"{label}: {name}" not in scores for name in candidates):
        return None
    return candidates[max(candidates, key=lambda name: scores[f"{label}: {name}"])]


def build_first_candidates():
    """Three settings for each row that has no KDD, and for each baseline."""

    def scale_weights(settings, **weights):
        return {
            scale: settings
            | {"weights": settings.get("weights", {}) | {k: round(scale * v, 8) for k, v in weights.items()}}
            for scale in SCALES
        }

    rows = {row: scale_weights(build_table_row(pooling, 0), sgd=weight) for row, (pooling, weight) in POOLINGS.items()}
    return rows | {
        "plop": scale_weights({"method": "plop"}, pod=0.01, pod_logits=0.0005),
        "mib": scale_weights({"method": "mib"}, kd=30),
        "SGD + KDD, no RC": scale_weights({"method": "sgd_kdd", "rc": False, "weights": {"kd": 10}}, sgd=0.05, kdd=1),
    }


def build_kdd_candidates(records):
    """Three KDD weights for each pooling, at the pooling weight that its row without KDD chose."""
    first_candidates = build_first_candidates()
    return {
        f"{row} + KDD": {scale: build_table_row(pooling, best["weights"]["sgd"], scale) for scale in SCALES}
        for row, (pooling, _) in POOLINGS.items()
        if (best := select_best(row, first_candidates[row], records))
    }


def build_search(candidates):
    return [
        Trial(f"{label}: {name}", CAMVID_TRIAL | HELD_OUT | settings)
        for label, options in candidates.items()
        for name, settings in options.items()
    ]


def select_rows(read_records):
    """Each row's settings, with the weights that scored best on held-out CamVid images."""
    records = read_records("published_search") + read_records("published_search_kdd")
    candidates = build_first_candidates() | build_kdd_candidates(records)
    rows = {label: best for label, options in candidates.items() if (best := select_best(label, options, records))}
    for label in KD_10_ROWS.intersection(rows):  # to tell the effect of RC from that of kd=100
        rows[f"{label}, kd=10"] = rows[label] | {"weights": rows[label]["weights"] | {"kd": 10}}
    return rows | {"finetune": {"method": "finetune"}, "joint": {"method": "joint"}}


def build_row_settings(protocol, row):
    is_joint = row["method"] == "joint"
    return {name: value for name, value in protocol.items() if not (is_joint and name.startswith("later_"))} | row


def build_published_studies(read_records):
    """Each study's trials. `read_records(study)` returns what an earlier study has measured."""
    rows = select_rows(read_records)
    return {
        "published_search": build_search(build_first_candidates()),
        "published_search_kdd": build_search(build_kdd_candidates(read_records("published_search"))),
        "published_camvid": [
            Trial(
                label,
                build_row_settings(CAMVID_TRIAL | {"seed": seed}, row),
                first_step=None if label == "joint" else CAMVID_TRIAL | HELD_OUT | row,  # the search's own step 0
                every_step=True,
            )
            for seed in SEEDS
            for label, row in rows.items()
        ],
        "published_voc": [Trial(label, build_row_settings(VOC_TRIAL, row)) for label, row in rows.items()],
    }
