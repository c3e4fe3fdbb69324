"""Reading a run directory. docs/run-folders.md describes the format."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from csslib.config import Config, validate
from csslib.errors import UserError
from csslib.inference.segmenter import Segmenter
from csslib.metrics import SCORES, list_step_scores
from csslib.runs.files import (
    CONFIG,
    LOSSES,
    MEMORY,
    MODEL,
    RESTORE_HINT,
    RESULTS,
    compute_file_checksum,
    get_step_directory,
    list_step_files,
    read_json,
    read_tensors,
    write_tensors,
)
from csslib.runs.identity import get_conditions
from csslib.runs.migration import upgrade_manifest
from csslib.runs.reports import format_edit_report, format_extension_report, format_unlearned_classes
from csslib.runs.serialization import load_network
from csslib.runtime.caches import Caches
from csslib.runtime.hardware import create_device_context
from csslib.runtime.progress import log

if TYPE_CHECKING:  # slow to import, and prediction does not need it
    import pandas as pd

FAILED_IOU = 5  # in percent; a class below it is reported as failed
OMIT_OVERWRITE_HINT = "To resume, run it again without overwrite=True, which would delete the finished steps."


@dataclass(repr=False)
class Run:
    """A run directory, as `train`, `extend`, `edit` and `open_run` return it.

    Attributes:
        path: The directory.
        record: The manifest, config.json.
        steps: The entry of each finished step in results.json.
        checksums: The SHA-256 of its files, by relative path.
        caches: What its training cached, which later calls reuse for as long as this object lives.
    """

    path: Path
    record: dict[str, Any]
    steps: list[dict[str, Any]]
    checksums: dict[str, str] = field(default_factory=dict)
    caches: Caches | None = field(default=None, compare=False)

    @property
    def settings(self) -> dict[str, Any]:
        """Every setting, resolved."""
        return self.record["settings"]

    @property
    def departures(self) -> list[str]:
        """The deviations from the paper's protocol."""
        return self.record["departures"]

    @property
    def conditions(self) -> dict[str, Any]:
        """Values that are equal for runs that differ only in their seed."""
        return get_conditions(self.record)

    @property
    def folders(self) -> list[dict[str, Any]]:
        """Each data set that the run was trained on, with its `path` and the `options` that it was read with."""
        options = {name: self.settings.get(name) for name in Config.names("folder")}
        return self.record["data"].get("folders", [{"path": self.settings["data"], "options": options}])

    @property
    def finished(self) -> bool:
        """Whether the run has every step of its task."""
        return len(self.steps) >= self.record["planned_steps"]

    @property
    def scores(self) -> "pd.DataFrame":
        """The mIoU in percent after each step, and the background's IoU if the data has one."""
        import pandas as pd

        counts = pd.DataFrame(self.steps, columns=["step", "classes", "train_images", "val_images", "seconds"])
        scores = pd.DataFrame(list_step_scores(self.steps) or dict.fromkeys(SCORES[:3], ()), dtype=float)
        return counts.drop(columns="seconds").join([scores, counts.seconds]).set_index("step")

    @property
    def iou(self) -> "pd.DataFrame":
        """The IoU in percent, steps by classes. NaN marks a class that is not yet learned, or not in validation."""
        import pandas as pd

        return pd.DataFrame([step["iou"] for step in self.steps], dtype=float).rename_axis("step")

    @property
    def losses(self) -> "pd.DataFrame":
        """Each unweighted loss term of each iteration."""
        from csslib.runs.loss_log import read_losses

        self._verify_losses()
        return read_losses(self.path)

    def verify(self) -> Self:
        """Return the run, or raise a UserError that names a file that is missing, damaged or another run's."""
        for step in range(len(self.steps)):
            required = list_step_files(step, [MODEL, MEMORY])
            self.verify_files(name for name in list_step_files(step) if name in required or name in self.checksums)
        self._verify_losses()
        return self

    def _verify_losses(self) -> None:
        """Skip an unfinished run, whose log grows between checksums."""
        if self.finished and (self.path / LOSSES).exists():
            self.verify_files([LOSSES])

    def verify_files(self, names: Iterable[str]) -> None:
        """Like `verify`, for the files with the relative paths `names`."""
        for name in names:
            if not (path := self.path / name).is_file():
                raise UserError(f"{path} is missing. {RESTORE_HINT}")
            if name in self.checksums and compute_file_checksum(path) != self.checksums[name]:
                hint = "Restore it, or delete it: the models do not need it." if name == LOSSES else RESTORE_HINT
                raise UserError(f"{path} is damaged, or another run's: {RESULTS} has another checksum for it. {hint}")

    def resolve_step_index(self, step: int | None) -> int:
        """Return `step` if it is finished, or the index of the last finished step for None."""
        last_index = len(self.steps) - 1
        if not self.steps:
            hint = OMIT_OVERWRITE_HINT if self.settings.get("overwrite") else "Run its command again to resume."
            raise UserError(f"{self.path} has no finished step yet. {hint}")
        if step is not None:
            if not 0 <= step <= last_index:
                raise UserError(f"{self.path} has steps 0 to {last_index}, not {step}.")
            return step
        if not self.finished and self.settings["last_step"] is None and self.steps == _read_results(self.path)["steps"]:
            log.warning(f"{self.path.name} is unfinished, so this is its step {last_index}.")
        return last_index

    def model(self, step: int | None = None, **machine_settings: Any) -> Segmenter:
        """Load the model of `step`, or of the last step. `machine_settings` are `device` and `precision`."""
        return load(self.get_model_file(step), **machine_settings)

    def get_model_file(self, step: int | None = None) -> Path:
        """Verify and return the model file of `step`, or of the last step."""
        (name,) = list_step_files(self.resolve_step_index(step), [MODEL])
        self.verify_files([name])
        return self.path / name

    def save_model(self, path: str | Path, step: int | None = None) -> Path:
        """Write one model as a file that `csslib.load` reads without the run directory.

        Args:
            path: The file to create. It must not exist.
            step: The step; the last by default.

        Returns:
            The file.

        Example:
            >>> csslib.open_run("runs/extended").save_model("model.safetensors")
        """
        path = Path(path).expanduser()
        if path.exists():
            raise UserError(f"{path} already exists. `path` must name a new file.")
        tensors, metadata = read_tensors(self.get_model_file(step))
        write_tensors(path, tensors, **metadata)
        return path

    def as_record(self, label: str | None = None) -> dict[str, Any]:
        """Return the scores and distinguishing settings as plain data, under `label` or the method's name."""
        names = ("method", "task", "setting", "recipe", "order", "backbone", "seed")
        return {
            "label": label or self.settings["method"],
            "data": self.record["data"]["kind"],
            "data_name": Path(self.settings["data"]).name,
            **{name: self.settings[name] for name in names},
            "conditions": self.conditions,
            "finished": self.finished,
            "steps": self.steps,
        }

    def table(self) -> "pd.DataFrame":
        """Return `scores`, formatted for display."""
        table = self.scores.rename(columns={"train_images": "train", "val_images": "val"})
        table["classes"] = [", ".join(names) if len(names) <= 3 else f"{len(names)} classes" for names in table.classes]
        table.loc[["edit" in step for step in self.steps], "classes"] = "(edited)"
        return table

    def caption(self) -> str:
        """Return one line on what was run, and how it was scored."""
        settings = self.settings
        protocol = f"{settings['task']} {settings['setting']}" if settings["task"] else "no task"
        scored = "whole images" if settings["scoring"] == "whole" else "center crops"
        subject = f"{settings['method']} on {self.record['data']['kind']}, {protocol}"
        status = "" if self.finished else "; unfinished"
        return f"{subject}; mIoU (%) on {scored}; one seed ({settings['seed']}){status}"

    def extension_report(self) -> str:
        """Return what `extend` measured, or "" for other runs."""
        return format_extension_report(self.steps, self.record["data"])

    def edit_report(self) -> str:
        """Return what `edit` changed, or "" for other runs."""
        return format_edit_report(self.steps)

    def format_class_iou(self) -> str:
        """Return one line with each class's IoU in the last step, or "" if it has no scores."""
        iou = self.steps[-1]["iou"] if self.steps else {}
        if all(value is None for value in iou.values()):
            return ""
        entries = (f"{name} {'absent' if value is None else f'{value:.1f}'}" for name, value in iou.items())
        return f"IoU by class: {', '.join(entries)}"

    def format_failed_classes(self) -> str:
        """Return a warning about the classes whose IoU in the last step is below `FAILED_IOU`, or "" for none."""
        last_step = self.steps[-1] if self.steps else {"iou": {}}
        failed = [name for name, value in last_step["iou"].items() if value is not None and value < FAILED_IOU]
        if not failed:
            return ""
        earlier_iou = self.iou[:-1].max()
        forgotten = [name for name in failed if earlier_iou.get(name, 0) >= FAILED_IOU]
        unlearned = [name for name in failed if name not in forgotten]
        sentences = [f"Warning: the IoU is below {FAILED_IOU} for {len(failed)} of {len(last_step['iou'])} classes."]
        if forgotten:
            sentences.append(f"Forgotten since an earlier step: {', '.join(forgotten)}.")
        if unlearned:
            sentences.append(
                f"Never learned: {', '.join(unlearned)}. Check their masks with `csslib check`, "
                "label more images, or set `tile` for small objects."
            )
        return " ".join(sentences)

    def _format_notes(self) -> list[str]:
        report = self.extension_report() or self.edit_report()
        notes = [self.format_class_iou(), self.format_failed_classes(), format_unlearned_classes(self.record["data"])]
        return report.splitlines() or list(filter(None, notes))

    def __repr__(self) -> str:
        table = self.table().to_string(float_format="{:.1f}".format, na_rep="-")
        return "\n".join([self.caption(), table, *self._format_notes()])

    def _repr_html_(self) -> str:
        table = self.table().to_html(float_format="{:.1f}".format, na_rep="–", border=0)
        caption, *notes = (f"<p>{escape(line)}</p>" for line in [self.caption(), *self._format_notes()])
        return "".join([caption, table, *notes])


def open_run(path: str | Path | Run) -> Run:
    """Open a run, finished or not, and verify all its files.

    Args:
        path: The run directory.

    Returns:
        The run, with its settings, scores and losses.

    Example:
        >>> csslib.open_run("runs/demo").scores
    """
    return read_run(path).verify()


def read_run(path: str | Path | Run) -> Run:
    """Like `open_run(path)`, but read and verify only config.json and results.json."""
    if isinstance(path, Run):
        return path
    path = Path(path).expanduser()
    if not (path / CONFIG).is_file():
        raise UserError(f"{path} is not a run directory: it has no {CONFIG}.")
    manifest = read_json(path / CONFIG)
    results = _read_results(path)
    if not manifest.keys() >= {"settings", "identity"}:
        raise UserError(f"{path / CONFIG} was not written by csslib.")
    steps = results["steps"]
    run = Run(path, upgrade_manifest(manifest, path, len(steps)), steps, results.get("checksums", {}))
    run.verify_files([CONFIG])
    return run


def _read_results(run_directory: Path) -> dict[str, Any]:
    return read_json(run_directory / RESULTS) if (run_directory / RESULTS).exists() else {"steps": []}


def load(run: str | Path | Run, step: int | None = None, **machine_settings: Any) -> Segmenter:
    """Load a trained model.

    Args:
        run: A run, its directory, or one model file.
        step: The step of the run; the last by default.
        machine_settings: `device` and `precision`.

    Returns:
        The model, ready to predict.

    Example:
        >>> mask = csslib.load("runs/demo").predict("image.jpg")
    """
    config = validate(machine_settings)
    if unused := sorted(config.model_fields_set - set(Config.names("machine"))):
        raise UserError(f"A trained model does not take {unused[0]!r}. It takes device and precision.")
    if isinstance(run, Run) or not (file := Path(run).expanduser()).is_file():
        return read_run(run).model(step, **machine_settings)
    if step is not None and file.absolute().parent.name != get_step_directory(Path(), step).name:
        raise UserError(f"{file} holds one model. Omit `step`, or pass the run directory.")
    return Segmenter(*load_network(file), create_device_context(config))
