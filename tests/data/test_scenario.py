from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from csslib.data.dataset import Dataset
from csslib.data.scenario import build_scenario, split_classes
from csslib.data.shapes import SyntheticSample, build_shapes_dataset
from csslib.errors import UserError


@dataclass(eq=False)
class StubSample:
    pixels: dict


def build_dataset(classes, train, val=()):
    samples = [[StubSample(dict.fromkeys(ids, 1)) for ids in split] for split in (train, val)]
    return Dataset("voc", {i: f"c{i}" for i in range(classes + 1)}, 0, *samples, "")


VOC_TEST = [869, 893, 1005, 1081, 1140, 1240, 1277, 1329, 1353, 1421, 1449]
PUBLISHED_COUNTS = {  # overlapped, disjoint, test
    ("voc", "19-1"): ([10410, 548], [10034, 548], [1421, 1449]),
    ("voc", "15-5"): ([9568, 2145], [8437, 2145], [1240, 1449]),
    ("voc", "15-1"): ([9568, 487, 299, 491, 500, 548], [8437, 378, 299, 420, 500, 548], VOC_TEST[5:]),
    ("voc", "10-1"): (
        [6139, 528, 1177, 444, 482, 3898, 487, 299, 491, 500, 548],
        [3706, 188, 868, 227, 201, 3247, 378, 299, 420, 500, 548],
        VOC_TEST,
    ),
    ("ade", "100-50"): ([20192, 9390], [10806, 9390], [2000] * 2),
    ("ade", "50-50"): ([20177, 13186, 9390], [4838, 5968, 9390], [1997, 2000, 2000]),
    ("ade", "100-10"): ([20192, 1710, 2294, 2747, 4279, 2844], [10806, 861, 1009, 1445, 3231, 2844], [2000] * 6),
    ("ade", "100-5"): (
        [20192, 1142, 600, 1234, 1204, 1151, 1874, 1807, 2943, 1238, 1898],
        [10806, 597, 264, 499, 510, 493, 952, 1040, 2191, 946, 1898],
        [2000] * 11,
    ),
}


@pytest.mark.realdata
@pytest.mark.parametrize(("name", "task"), PUBLISHED_COUNTS)
def test_image_counts_equal_the_published_ones(real_data, name, task):
    files = [real_data / "class-lists" / f"{name}-{split}.txt" for split in ("train", "val")]
    dataset = build_dataset(
        20 if name == "voc" else 150,
        *([map(int, line.split()[1:]) for line in f.read_text().splitlines()] for f in files),
    )
    overlapped, disjoint = (build_scenario(dataset, task, setting) for setting in ("overlapped", "disjoint"))
    counts = [len(s.train) for s in overlapped], [len(s.train) for s in disjoint], [len(s.val) for s in overlapped]
    assert counts == PUBLISHED_COUNTS[name, task]


@given(st.integers(1, 30), st.integers(1, 30), st.integers(1, 30))
def test_a_task_assigns_each_class_once_or_is_rejected(classes, first, each):
    order = list(range(1, classes + 1))
    if first + each > classes:
        with pytest.raises(UserError, match="needs at least"):
            split_classes(order, f"{first}-{each}")
        return
    groups = split_classes(order, f"{first}-{each}")
    assert sum(groups, []) == order and len(groups[0]) == first
    assert all(len(group) == each for group in groups[1:-1]) and 1 <= len(groups[-1]) <= each


@given(st.permutations(range(1, 8)), st.integers(1, 4), st.integers(1, 3))
def test_training_never_sees_an_old_or_future_label(order, first, each):
    mask = np.arange(-1, 8)
    for step in build_scenario(build_dataset(7, [range(8)]), f"{first}-{each}", order=order):
        for split, visible in ((step.train, step.classes), (step.val, step.seen)):
            assert split.relabel(mask).tolist() == [-1] + [order.index(c) + 1 if c in visible else 0 for c in range(8)]


def test_order_accepts_names_and_voc_letters():
    assert build_scenario(build_dataset(3, []), "1-1", order=[" C3", 1, "c2"])[-1].seen == [3, 1, 2]
    assert [step.classes for step in build_scenario(build_dataset(20, []), "15-1", order=["B"])[1:]] == [
        [17],
        [3],
        [6],
        [18],
        [10],
    ]
    with pytest.raises(UserError, match="each of these classes once"):
        build_scenario(build_dataset(3, []), "1-1", order=[1, 1, 2])


def test_scenes_depend_on_their_name_alone():
    assert (
        SyntheticSample("a").photo().tobytes()
        == SyntheticSample("a").photo().tobytes()
        != SyntheticSample("b").photo().tobytes()
    )
    assert {class_id for scene in build_shapes_dataset().val for class_id in scene.pixels} == set(range(9))
