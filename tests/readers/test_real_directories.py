import json
from collections import Counter

import numpy as np
import pytest

from csslib.config import Config, validate
from csslib.data.sources import open_dataset
from csslib.errors import UserError
from csslib.tools.check import check


@pytest.mark.realdata
def test_every_kind_of_directory_gives_its_expected_result(real_data):
    cases = json.loads((real_data / "user-folders" / "expected.json").read_text())
    assert len(cases) >= 21
    for name, case in cases.items():
        words = case["options"]
        given = {flag[2:].replace("-", "_"): value for flag, value in zip(words[::2], words[1::2], strict=True)}
        path, options = real_data / "user-folders" / name, validate(given).model_dump(include={*Config.names("folder")})
        if "pixels" not in case:
            with pytest.raises(UserError, match="|".join(case["any_word"])):
                open_dataset(path, **options)
            continue
        dataset, pixels = open_dataset(path, **options), Counter()
        for sample in (*dataset.train, *dataset.val):
            mask = sample.mask()
            pixels.update({dataset.classes[id_]: int((mask == id_).sum()) for id_ in sample.pixels})
            if "photo" in case:
                gray = np.asarray(sample.photo().convert("L"))
                assert abs(gray[mask > 0].mean() - gray[mask == 0].mean()) >= case["photo"]["least_gap"], name
        assert sorted(dataset.classes.values()) == sorted(case["classes"]), name
        assert pixels == pytest.approx(case["pixels"], rel=case.get("tolerance", 0)), name


@pytest.mark.realdata
def test_every_tool_export_gives_its_expected_result(real_data):
    cases = json.loads((real_data / "tool-exports" / "expected.json").read_text())
    assert len(cases) >= 14
    for name, case in cases.items():
        path = real_data / "tool-exports" / name
        if "any_word" in case:
            with pytest.raises(UserError, match="|".join(f"{word}s? " for word in case["any_word"])):
                check(path, **case.get("options", {}))
            continue
        dataset = check(path, **case.get("options", {})).dataset
        samples = [*dataset.train, *dataset.val]
        ids = {class_name: class_id for class_id, class_name in dataset.classes.items()}
        assert len(samples) == case.get("image_count", len(samples)), name
        if "val_names" in case:
            assert [sample.name for sample in dataset.val] == case["val_names"], name
        for class_name, count in case.get("pixels", {}).items():
            actual = sum((sample.mask() == ids[class_name]).sum() for sample in samples)
            assert actual == pytest.approx(count, rel=case.get("tolerance", 0)), name
        for sample in samples if "bright_class" in case else ():
            gray = np.asarray(sample.photo().convert("L"), float)
            mask = sample.mask()
            inside = mask == ids[case["bright_class"]]
            is_bright = gray > (gray.min() + gray.max()) / 2
            assert (inside & is_bright).sum() > 0.8 * (inside | is_bright).sum(), name
            assert gray[inside].mean() - gray[~inside & (mask >= 0)].mean() >= case.get("min_contrast", 0), name
