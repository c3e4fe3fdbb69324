"""The commands and the code that the README and the docs show, run page by page with a tiny network."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from markdown_it import MarkdownIt
from PIL import Image

import csslib
from csslib import cli, presets
from csslib.data import sources
from csslib.methods.registry import get_all_settings
from csslib.runs.config_resolution import parse_settings

ROOT = Path(__file__).resolve().parents[1]
NEEDS_A_DOWNLOAD = re.compile(r'CSSLIB_DATA|data[ =]"?(voc|ade)\b|--int8')  # these are only parsed
TINY = presets.PRESETS["demo"] | {"size": 32, "crop": 32, "batch_size": 4, "iterations": 2, "later_iterations": 1}
ANIMALS = {1: (1, "cat"), 2: (2, "dog"), 3: (3, "car"), 6: (4, "bus")}


def examples(page):
    """Each Python block, and each csslib command in a block or in a table."""
    for token in MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8")):
        if token.type == "fence" and token.info == "python":
            yield token.content
        elif token.type == "fence":
            yield from re.findall(r"(?m)^csslib .*", token.content)
        elif re.fullmatch(r"`csslib train --preset paper [^`]*`", token.content):
            yield token.content.strip("`")


@pytest.fixture
def workspace(write_dataset, tmp_path, monkeypatch):
    """The directories, images and runs that the pages refer to."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CSSLIB_RUNS", str(tmp_path / "cache"))
    monkeypatch.setattr(presets, "PRESETS", dict.fromkeys(presets.PRESETS, TINY))
    monkeypatch.setattr(presets, "STABLE_PRESETS", {})
    monkeypatch.setitem(presets.RECIPES, "stable", presets.RECIPES["stable"] | {"later_warmup": 1, "realign": 1})
    animals, sheep = write_dataset(ANIMALS), write_dataset({8: (1, "sheep")}, 3, seed="b")
    others, scenes = write_dataset(ANIMALS, 4, seed="c"), write_dataset({i: (i, f"shape {i}") for i in range(1, 9)}, 30)
    monkeypatch.setattr(sources, "UNDERWATER", scenes)
    monkeypatch.setattr(
        sources, "build_shapes_dataset", lambda: sources.replace(sources.open_directory(scenes), kind="shapes")
    )
    directories = dict.fromkeys(("my_folder", "my_data", "my_photos"), animals) | {"camvid": scenes}
    directories |= {"new_class_folder": sheep, "sheep_photos": sheep, "test_folder": others, "old_photos": others}
    for name, source in (directories | dict.fromkeys(("photos", "images"), others / "images")).items():
        shutil.copytree(source, name)
    photo = Image.open(next(Path("photos").iterdir()))
    for name in ("photo.jpg", "photos/IMG_0412.jpg"):
        photo.save(name)
    for name in ("a", "mine"):
        csslib.train(data="my_folder", out=f"runs/{name}")
    layers = [torch.nn.Conv2d(3, 8, 3, padding=1), torch.nn.ReLU(), torch.nn.Conv2d(8, 8, 1), torch.nn.ReLU()]
    labels = 3 * torch.eye(16, dtype=torch.long).expand(2, 16, 16)
    own_model = {
        "model": torch.nn.Sequential(*layers, torch.nn.Conv2d(8, 3, 1)),
        "loader": [(torch.randn(2, 3, 16, 16), labels)],
    }
    return own_model | {"csslib": csslib, "json": json, "np": np, "onnxruntime": onnxruntime, "photo": photo}


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if any(examples(page))],
    ids=lambda page: page.name,
)
def test_a_page_s_examples_run(page, workspace):
    if page.name == "run-folders.md":
        csslib.train(data="shapes", out="runs/demo")
    for example in examples(page):
        words = shlex.split(example, comments=True)[1:] if example.startswith("csslib ") else None
        if words and NEEDS_A_DOWNLOAD.search(example):
            options = vars(cli.build_parser(get_all_settings()).parse_args(words))
            parse_settings({name: value for name, value in options.items() if name in get_all_settings()})
        elif words:
            assert cli.main(words) == 0, example
            if words[0] == "edit":  # the same edit follows in Python
                shutil.rmtree(words[-1])
        elif NEEDS_A_DOWNLOAD.search(example):
            compile(example, page.name, "exec")
        else:
            exec(example, workspace)
