"""Files that must stay in step with the code."""

import inspect
import re
import runpy
import tomllib
from pathlib import Path

import yaml

import csslib

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
PYTHON = (ROOT / ".python-version").read_text("utf-8").strip()


def test_the_conda_environment_has_the_project_s_python_and_every_extra_for_users():
    python, _, from_pip = yaml.safe_load((ROOT / "environment.yml").read_text("utf-8"))["dependencies"]
    extras = ",".join(name for name in PROJECT["optional-dependencies"] if name != "dev")
    assert (python, from_pip) == (f"python={PYTHON}", {"pip": [f"--editable .[{extras}]"]})


def test_no_extra_asks_for_the_unrelated_package_named_csslib():
    lines = [PROJECT["name"], *(line for extra in PROJECT["optional-dependencies"].values() for line in extra)]
    assert not [line for line in lines if re.match(r"csslib(?!-)", line)]


def test_one_version():
    assert (
        csslib.__version__
        == PROJECT["version"]
        == yaml.safe_load((ROOT / "CITATION.cff").read_text("utf-8"))["version"]
    )


def test_the_settings_reference_and_the_keywords_are_the_config_s():
    script = runpy.run_path(str(ROOT / "docs" / "write_settings.py"))
    for path, build_text in script["GENERATED_FILES"].items():
        assert path.read_text(encoding="utf-8") == build_text(), "run docs/write_settings.py"


def test_help_and_completion_list_every_setting():
    for name in ("task", "later_lr", "kernels", "replay", "exemplars"):
        assert f"{name}: " in csslib.train.__doc__ and name in inspect.signature(csslib.train).parameters
