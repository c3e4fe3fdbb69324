"""A held-out split is a fifth, and keeps related images on one side."""

import hashlib
import random
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import csslib
from csslib.data.shapes import SyntheticSample
from csslib.data.sources import open_dataset
from csslib.readers import duplicates
from csslib.readers.duplicates import Signature, SignatureIndex, match_duplicates
from csslib.readers.splitting import split_samples


@dataclass(frozen=True)
class NoiseSample:
    name: str
    class_ids: tuple = (0, 1)
    seed: str = ""  # samples with one seed have the same pixels, but not the same digest
    is_uncorrected: bool = False

    @property
    def photo_digest(self):
        return hashlib.sha256(self.name.encode()).digest()

    @property
    def pixels(self):
        return dict.fromkeys(self.class_ids, 1)

    def photo(self):
        return Image.frombytes("RGB", (16, 16), random.Random(self.seed or self.name).randbytes(768))

    def mask(self):
        mask = np.zeros((32, 32), np.int32)
        top, left = divmod(int(self.name) * 100, 28)
        mask[top : top + 4, left : left + 4] = 1
        return mask


def get_val_names(samples):
    return [sample.name for sample in split_samples(samples)[1]]


@given(st.integers(5, 60), st.integers(0, 99))
def test_a_fifth_is_held_out_and_every_class_is_trained_on(count, seed):
    rng = random.Random(seed)
    samples = [NoiseSample(f"{rng.getrandbits(64):x}", (0, rng.randint(1, 4))) for _ in range(count)]
    train, val = split_samples(samples)
    assert round(count / 5) <= len(val) <= max(round(count / 5), count / 4)
    assert Counter(train + val) == Counter(samples)
    assert {i for sample in train for i in sample.pixels} == {i for sample in samples for i in sample.pixels}


@pytest.mark.parametrize("count", [14, 25])
def test_a_small_directory_holds_out_a_fifth_with_each_class_on_both_sides(write_dataset, count):
    for seed in "abc":
        dataset = open_dataset(write_dataset({1: (1, "disc"), 2: (2, "square")}, count, seed=seed))
        assert len(dataset.val) == round(count / 5)
        assert {class_id for sample in dataset.val for class_id in sample.pixels} == {0, 1, 2}


def test_classes_in_numbered_order_are_all_held_out():
    val = split_samples([NoiseSample(f"{i}", (0, 1 + i // 20)) for i in range(100)])[1]
    assert len(val) == 20 and min(Counter(sample.class_ids for sample in val)[0, i] for i in range(1, 6)) >= 2


@given(st.lists(st.integers(3, 40), min_size=3, max_size=8) | st.just([3, 100, 3]))
def test_unequal_groups_give_about_a_fifth(sizes):
    samples = [NoiseSample(f"{'abcdefgh'[group]}/{i}") for group, size in enumerate(sizes) for i in range(size)]
    assert len(get_val_names(samples)) == pytest.approx(len(samples) / 5, rel=0.25, abs=1)


@pytest.mark.parametrize("pattern", ["{}/{}", "clip_{}_{}"])
def test_groups_that_fit_are_held_out_whole(pattern):
    train, val = split_samples([NoiseSample(pattern.format(group, i)) for group in "abcdefghij" for i in range(6)])
    assert len(val) == 12 and {sample.name[:-1] for sample in train}.isdisjoint(sample.name[:-1] for sample in val)


@pytest.mark.parametrize("pattern", ["frame{}", "stack/{:04}", "clip_mp4-{}_jpg.rf.{:x}"])
@pytest.mark.parametrize("seed", ["", "a fixed camera"])
def test_frames_are_held_out_as_one_block(pattern, seed):
    names = [pattern.format(i, 7919 * i) for i in range(50)]
    assert set(get_val_names([NoiseSample(name, seed=seed) for name in sorted(names)])) == set(names[:10])


def test_roboflow_variants_stay_on_one_side():
    sources = [f"{random.Random(i).getrandbits(32):x}_jpg" for i in range(30)]
    names = get_val_names(
        [NoiseSample(f"{source}.rf.{variant}") for variant in ("0a", "1b", "c2") for source in sources]
    )
    assert list(Counter(name.partition(".")[0] for name in names).values()) == [3] * 6


def test_resized_and_reencoded_copies_stay_on_one_side(tmp_path):
    for part in ("images", "masks"):
        (tmp_path / part).mkdir()
    for index in range(20):
        scene = SyntheticSample(f"copy{index}")
        for number, size, suffix in ((index, 96, "png"), (40 - index, 240, "jpg"), (41 + index * 7 % 20, 96, "jpg")):
            scene.photo().resize((size, size)).save(tmp_path / "images" / f"{number}.{suffix}", quality=80)
            mask = Image.fromarray((scene.mask() > 0).astype(np.uint8) * (1 + index % 2))
            mask.resize((size, size), Image.Resampling.NEAREST).save(tmp_path / "masks" / f"{number}.png")
    numbers = {int(sample.name) for sample in open_dataset(tmp_path, class_names=["background", "a", "b"]).val}
    assert len(numbers) == 12
    assert numbers == {number for i in numbers if i < 20 for number in (i, 40 - i, 41 + i * 7 % 20)}


def test_uncorrected_predictions_and_too_few_distinct_images_are_not_held_out():
    assert get_val_names([NoiseSample(str(i), is_uncorrected=i < 10) for i in range(20)]) == ["10", "11"]
    assert get_val_names([NoiseSample(str(i), seed=f"source {i % 4}") for i in range(12)]) == []


def test_a_fixed_camera_s_images_with_other_masks_are_no_duplicates():
    samples = [NoiseSample(str(i), seed="a fixed camera") for i in range(8)]
    assert match_duplicates(samples[3:], samples[:4]) == {0: "3"}


@given(st.integers(0, 2**256 - 1), st.sets(st.integers(0, 255), max_size=20))
def test_the_index_finds_exactly_the_hashes_within_the_distance(image_hash, flipped_bits):
    index = SignatureIndex()
    index.add(Signature.from_hex(Signature(image_hash, b"abc").to_hex()), "found")
    matches = set(index.find_matches(Signature(image_hash ^ sum(1 << bit for bit in flipped_bits), b"abc")))
    assert matches == ({"found"} if len(flipped_bits) <= duplicates.MAX_IMAGE_DISTANCE else set())


def test_a_lookup_compares_a_bounded_number_of_hashes(monkeypatch):
    index, signature, comparisons = SignatureIndex(), Signature(1, b"abc"), []
    for value in range(5000):
        index.add(signature, value)
    monkeypatch.setattr(Signature, "matches", lambda self, other: comparisons.append(other))
    assert not list(index.find_matches(signature))
    assert len(comparisons) == len(duplicates.BANDS) * duplicates.BUCKET_SIZE


def test_a_benchmark_s_holdout_is_fixed():
    dataset = csslib.plan(data="shapes", holdout=0.25).dataset
    names = " ".join(sample.name for sample in dataset.val)
    assert (dataset.fingerprint, hashlib.sha256(names.encode()).hexdigest()[:8]) == ("shapes-1/0.25", "deb925a4")


@pytest.mark.realdata
def test_camvid_s_validation_split_has_no_duplicates(real_data):
    dataset = open_dataset(real_data / "camvid", class_names=list("abcdefghijk"), ignore=11, background="none")
    assert len(dataset.val) == 101 and duplicates.find_duplicates(dataset) == []
