import random

from hypothesis import given
from hypothesis import strategies as st

import csslib
from csslib.methods.exemplars import select_exemplars
from csslib.methods.rehearsal import collect_features
from csslib.runs.files import read_tensors


@given(st.lists(st.sets(st.integers(1, 4)), max_size=30), st.integers(1, 40))
def test_selection_ends_repeats_no_image_and_covers_the_classes(image_classes, count):
    chosen = select_exemplars(image_classes, count, random.Random(0))
    assert len(set(chosen)) == len(chosen) == min(count, sum(map(bool, image_classes)))
    assert count < 4 or set().union(*(image_classes[index] for index in chosen)) == set().union(*image_classes)


def test_stored_images_have_only_the_labels_of_their_step_and_fill_half_a_batch(tiny, build_test_step):
    settings = tiny | {"method": "exemplars", "exemplars": 6}
    run = csslib.train(**settings, last_step=1)
    labels = read_tensors(run.path / "step_1" / "memory.safetensors")[0]["exemplar_labels"]
    image_classes = [set(mask.unique().tolist()) - {0} for mask in labels]
    assert (
        len(image_classes) == 6
        and {3} in image_classes
        and all(classes == {3} or classes <= {1, 2} for classes in image_classes)
    )

    method, step = build_test_step(run.path, "exemplars", 2, exemplars=6)
    batch = next(method.main_phase(step).batches(range(1)))
    assert (batch.ids < 0).tolist() == [False, False, True, True] and batch.labels[2:].max() < 4
    fitted = collect_features(step, step.teacher)[1]
    assert len(fitted) == (len(step.data) + 6) * 8 * 8 and fitted[:, 1:4].any()  # warm-up sees them too


def test_stored_images_stay_whole_where_the_step_s_own_do(tiny, build_test_step):
    settings = tiny | {"method": "exemplars", "exemplars": 3, "crop": 0}
    run = csslib.train(**settings, last_step=0)
    method, step = build_test_step(run.path, "exemplars", exemplars=3, crop=0)
    batch = next(method.main_phase(step).batches(range(1)))
    assert all(any(image.equal(kept) for kept in step.memory["exemplar_photos"]) for image in batch.photos[2:])
