"""Write docs/settings.md, and the keywords that editors complete, from the settings. A test fails when they differ."""

from pathlib import Path

from csslib.config import Config, validate
from csslib.methods import METHODS, Method
from csslib.methods.registry import find_methods_using, get_all_settings
from csslib.presets import PRESETS, RECIPES, STABLE_PRESETS, apply_presets

ROOT = Path(__file__).parents[1]
STUB_HEADER = """# The keywords of `train`, for editors to complete. Written by docs/write_settings.py.

from typing import TypedDict

class Settings(TypedDict, total=False):
"""
INTRODUCTION = """# Settings

<!-- Written by docs/write_settings.py from the fields of each Config. Edit those, not this file. -->

One set of names serves Python (`batch_size=8`), the command line (`--batch-size 8`) and papermill (`-p batch_size 8`).
An unknown name is an error. As text, a list is `8,4,2` and a mapping `kd=30,sgd=0`; JSON works too.
What you leave out comes from the preset, then the recipe, then the method.
A setting that would have no effect is refused, with the reason.

In Python, a `Path` given as `data` is always a directory, and `data` may be a pair of torch `Dataset`s, for training and validation, with `class_names`.
An item is `(image, mask)`, or a mapping with those keys. An image is a PIL image, an array or a tensor, of uint8 or of floats from 0 to 1.
A mask is H×W class ids, where 255 and negative ids are ignored. Leave out normalization and random transforms: csslib applies its own.
"""  # noqa: E501


def format_value(value: object) -> str:
    if isinstance(value, dict):
        value = ",".join(f"{name}={weight:g}" for name, weight in value.items())
    elif isinstance(value, float):
        value = f"{value:g}"
    return "" if value in (None, "") else f"`{value}`"


def format_table(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def format_settings(settings: dict[str, object]) -> str:
    return "; ".join(f"{name} {format_value(value)}" for name, value in settings.items())


def format_differences(configs: dict[str, Config]) -> str:
    """Return a table of the settings that differ among `configs`, with a column for each."""
    dumps = [config.model_dump(exclude={"preset", "recipe"}) for config in configs.values()]
    names = [name for name in dumps[0] if len({str(dump[name]) for dump in dumps}) > 1]
    rows = [[f"`{name}`", *(format_value(dump[name]) for dump in dumps)] for name in names]
    return format_table(["Setting", *configs], rows)


def format_methods(setting: str) -> str:
    others = [method for method in METHODS if method not in find_methods_using(setting)]
    return f"all but {', '.join(others)}" if len(others) < 4 else ", ".join(find_methods_using(setting))


def resolve_on_voc(**settings: str) -> Config:
    return apply_presets(validate({"task": "15-1", **settings}), "voc", Method)


def build_reference() -> str:
    """Return the text of docs/settings.md."""
    common_rows, method_rows = [], []
    for name, field in get_all_settings().items():
        if name in Config.model_fields:
            common_rows.append([f"`{name}`", format_value(field.default), field.description])
        else:
            method_rows.append([f"`{name}`", format_value(field.default), format_methods(name), field.description])
    stable_rows = [[f"`{name}`", format_settings(settings)] for name, settings in STABLE_PRESETS.items()]
    configs = [resolve_on_voc(recipe=recipe) for recipe in RECIPES]
    default_rows = [
        [f"`{name}`", *(format_settings(method.defaults(config, "voc")) for config in configs)]
        for name, method in METHODS.items()
    ]
    sections = {
        "Settings of every run": format_table(["Name", "Default", "Meaning"], common_rows),
        "Settings of methods and plugins": format_table(["Name", "Default", "Methods", "Meaning"], method_rows),
        "Presets": format_differences({name: resolve_on_voc(preset=name, recipe="published") for name in PRESETS})
        + "\nOn ADE20K, `paper` has 60 epochs.\n",
        "Recipes": format_differences({name: resolve_on_voc(preset="paper", recipe=name) for name in RECIPES})
        + "\n`stable`'s classifier rate is ten times `later_lr`, here `paper`'s. It also changes some presets:\n\n"
        + format_table(["Preset", "Under `stable`"], stable_rows),
        "Methods' defaults on VOC 15-1, at `vit` and `laptop`": format_table(
            ["Method", "`vit`, stable", "`laptop`, published"], default_rows
        ),
    }
    return INTRODUCTION + "".join(f"\n## {title}\n\n{text}" for title, text in sections.items())


def build_stub() -> str:
    """Return the text of the type stub from which editors complete the keywords of `train`."""
    return STUB_HEADER + "".join(f"    {name}: object\n" for name in get_all_settings())


GENERATED_FILES = {
    ROOT / "docs" / "settings.md": build_reference,
    ROOT / "csslib" / "runs" / "keywords.pyi": build_stub,
}

if __name__ == "__main__":
    for path, build_text in GENERATED_FILES.items():
        path.write_text(build_text(), encoding="utf-8")
