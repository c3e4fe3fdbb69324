import re
import shlex
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from csslib.config import Config, validate
from csslib.data.sources import open_dataset
from csslib.errors import UserError


class DirectoryBuilder:
    """Writes small labeled directories. Pair i has class 1 and 2 in blocks that move with i."""

    names = ["background", "cat", "dog"]
    count = 5

    def __init__(self, root):
        self.root = root

    @staticmethod
    def make_mask(i=0):
        ids = np.zeros((24, 32), np.uint8)
        ids[2:10, i : i + 8], ids[14:20, 10 + i : 26] = 1, 2
        return ids

    @staticmethod
    def make_image(i=0):
        return np.random.default_rng(i).integers(0, 256, (24, 32, 3), np.uint8)

    def save(self, name, content, **options):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str | bytes):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        else:
            (Image.fromarray(content) if isinstance(content, np.ndarray) else content).save(path, **options)
        return path

    def write_pairs(self, images="images/{}.jpg", masks="masks/{}.png", encode=lambda ids: ids, numbers=range(count)):
        for i in numbers:
            self.save(images.format(f"p{i}"), self.make_image(i))
            self.save(masks.format(f"p{i}"), encode(self.make_mask(i)))
        return self

    def write_classes(self, text="background\ncat\ndog\n", name="classes.txt"):
        self.save(name, text)
        return self

    def open(self, below="", **options):
        return open_dataset(self.root / below, **validate(options).model_dump(include={*Config.names("folder")}))

    def count_pixels(self, **options):
        """By class name, counted in the masks as they are read."""
        classes = self.open(**options).classes
        return Counter(
            classes.get(i) for sample in self.list_samples(**options) for i in sample.mask().ravel().tolist()
        )

    def get_notes(self, **options):
        return " ".join(self.open(**options).notes)

    @staticmethod
    def parse_options(message):
        """The options that a message offers, each as settings."""
        found = re.findall(r"--([a-z-]+) ('[^']*'|[\w,]*\w)", message)
        return [{name.replace("-", "_"): shlex.split(value)[0]} for name, value in found]

    def list_samples(self, **options):
        dataset = self.open(**options)
        return sorted([*dataset.train, *dataset.val], key=lambda sample: sample.name)

    def assert_matches_reference(self, ids=(0, 1, 2), **options):
        """The directory reads as the plain one does, with these ids for its three classes."""
        assert self.open(**options).classes == dict(zip(ids, self.names, strict=True))
        samples = self.list_samples(**options)
        assert len(samples) == self.count
        for i, sample in enumerate(samples):
            expected = np.array(ids)[self.make_mask(i)]
            assert sample.mask().dtype == np.int32
            np.testing.assert_array_equal(sample.mask(), expected)
            assert sample.pixels == dict(zip(*np.unique(expected, return_counts=True), strict=True))
            assert (sample.photo().mode, sample.photo().size) == ("RGB", (32, 24))

    def assert_rejected(self, *words, **options):
        with pytest.raises(UserError) as error:
            self.open(**options)
        message = str(error.value).replace("\\", "/")
        assert [word for word in words if word not in message] == [], message
        return message


@pytest.fixture
def directory(tmp_path):
    return DirectoryBuilder(tmp_path / "data")
