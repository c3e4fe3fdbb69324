"""The command line, generated from the config. Heavy imports wait until a command runs."""

import argparse
import atexit
import gc
import importlib
import io
import json
import signal
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic.fields import FieldInfo

import csslib
from csslib.config import Config, get_tags, validate
from csslib.errors import UserError, describe_unknown_name

if TYPE_CHECKING:
    from csslib.tools.predict import OutputFormat

DEVICE_SETTINGS = ("device", "precision")
OVERWRITE_FLAG: dict[str, Any] = {"action": "store_true", "help": "replace files that are edited or of other input"}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments`, by default the process's, and return its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # help and class names may not fit the output's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = sys.argv[1:] if arguments is None else arguments
    fields = _get_setting_fields(arguments[0] if arguments else "")
    parsed, extra = build_parser(fields).parse_known_args(arguments)
    options = vars(parsed)
    warnings.filterwarnings("ignore", "Image size")  # Pillow's warning precedes csslib's error
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that worker processes end too
    try:
        if extra:
            name = extra[0].lstrip("-").partition("=")[0].replace("-", "_")
            is_known = name in fields or not extra[0].startswith("-")
            raise UserError(
                f"This command does not take {extra[0]!r}; see its --help."
                if is_known
                else describe_unknown_name("setting", name, fields)
            )
        if options["action"] is not run_check:
            _import_torch()
        with redirect_stdout(sys.stderr if options.get("as_json") else sys.stdout):  # notes must not corrupt JSON
            output = options.pop("action")(**options)
        print(output)
    except UserError as error:
        print(f"csslib: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # the reader, such as `head`, closed the pipe
        sys.stdout = None
    except KeyboardInterrupt as interrupt:  # its notes say how to resume
        print("csslib: interrupted.", *getattr(interrupt, "__notes__", ()), file=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    return 0


def _get_setting_fields(command: str) -> Mapping[str, FieldInfo]:
    """Listing the methods' settings imports torch, so only the commands that train include them."""
    if command not in ("train", "extend"):
        return Config.model_fields
    _import_torch()
    from csslib.methods.registry import get_all_settings

    return get_all_settings()


def _import_torch() -> None:
    """Import torch and timm, whose million long-lived objects the garbage collector would scan repeatedly."""
    if "torch" not in sys.modules:
        gc.disable()
        importlib.import_module("csslib.runs.run")
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # or Triton reports its objects as leaked


def build_parser(fields: Mapping[str, FieldInfo]) -> argparse.ArgumentParser:
    """Build the parser of all commands, with an option for each of the settings in `fields` that a command takes."""
    reader_settings = Config.names("folder")
    parser = argparse.ArgumentParser("csslib", description="Continual semantic segmentation.")
    parser.add_argument("--version", action="version", version=csslib.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(
        action: Callable[..., str], settings: Iterable[str], required: Iterable[str] = (), reads_run: bool = True
    ) -> argparse.ArgumentParser:
        command = action.__name__.removeprefix("run_")
        subparser = commands.add_parser(command, help=action.__doc__, description=action.__doc__, allow_abbrev=False)
        subparser.set_defaults(action=action)
        if reads_run:
            subparser.add_argument("run", metavar="RUN")
            subparser.add_argument(
                "--step", type=int, metavar="N", help="which of the run's steps; the last by default"
            )
        for name in settings:
            field = fields[name]
            flag_options: dict[str, Any] = {"nargs": "?", "const": "true"} if field.annotation is bool else {}
            subparser.add_argument(
                f"--{name.replace('_', '-')}",
                metavar="X",
                required=name in required,
                help=field.description,
                **flag_options,
            )
        return subparser

    subparser = add_command(run_train, fields, reads_run=False)
    subparser.add_argument("--dry-run", action="store_true", help="print images per step, departures, time and memory")
    subparser = add_command(run_check, ("task", "setting", "order", *reader_settings), reads_run=False)
    subparser.add_argument("data", metavar="PATH")
    subparser.add_argument(
        "--sheet", metavar="FILE", help="an image file for the contact sheet; a temporary one by default"
    )
    subparser.add_argument("--overwrite", **OVERWRITE_FLAG)
    subparser.add_argument("--json", action="store_true", dest="as_json")
    subparser = add_command(run_evaluate, ("data", *reader_settings, "scoring", *DEVICE_SETTINGS), required=["data"])
    subparser.add_argument("--json", action="store_true", dest="as_json")
    subparser = add_command(run_predict, DEVICE_SETTINGS)
    subparser.add_argument(
        "source", metavar="IMAGES", help="an image, or a directory, whose subdirectories are mirrored"
    )
    subparser.add_argument("--out", metavar="DIR", required=True, help="gets the labels, classes.yaml and overlays/")
    subparser.add_argument(
        "--format",
        choices=("masks", "coco", "labelme"),
        default="masks",
        dest="output_format",
        help="masks of class ids (the default), or polygons to correct in a labeling tool",
    )
    subparser.add_argument(
        "--confidence", action="store_true", help="also write confidence/<stem>.png, where 255 is certain"
    )
    subparser.add_argument("--tile", metavar="X", help="a tile size in pixels, or false; by default as in training")
    subparser.add_argument("--overwrite", **OVERWRITE_FLAG)
    subparser = add_command(
        run_extend,
        ("data", "out", *reader_settings, *(name for name in fields if "extend" in get_tags(fields[name]))),
        required=["data", "out"],
    )
    subparser.add_argument(
        "--old-data", metavar="PATH", help="labeled images of the old classes, only to measure forgetting"
    )
    subparser.add_argument("--tile", metavar="X", help="the new classes' tile size in pixels, false, or auto")
    subparser = add_command(run_edit, ("overwrite",))
    repeated: dict[str, Any] = {"action": "append", "default": []}
    subparser.add_argument("--rename", metavar="OLD=NEW", help="give a class another name; may be repeated", **repeated)
    subparser.add_argument("--remove", metavar="NAME", help="turn a class into background; may be repeated", **repeated)
    subparser.add_argument("--merge", metavar="NEW=A+B", help="make one class of several; may be repeated", **repeated)
    subparser.add_argument("--out", metavar="RUN2", required=True, help="the new run's directory")
    subparser = add_command(run_export, ())
    subparser.add_argument("--out", metavar="FILE.onnx", required=True)
    subparser.add_argument(
        "--int8", action="store_true", help="8-bit weights, for transformers: smaller, and faster on a CPU"
    )
    subparser.add_argument(
        "--photos", metavar="PATH", help="images that show every class, on which --int8 is validated"
    )
    subparser.add_argument(
        "--confidence", action="store_true", help="add a second output: the predicted class's probability"
    )
    subparser.add_argument("--overwrite", **OVERWRITE_FLAG)
    return parser


def run_train(dry_run: bool, **settings: Any) -> str:
    """Train every step of a task. The same command resumes."""
    if dry_run:
        from csslib.tools.dry_run import dry_run as estimate_run

        return estimate_run(csslib.plan(**settings))
    if not settings["out"]:
        raise UserError("Give the run a directory with --out.")
    run = csslib.train(**settings)
    departures = "".join(f"\n- {line}" for line in run.departures)
    sections = [str(run), departures and f"Departures from the paper:{departures}", f"The run is in {run.path}"]
    return "\n\n".join(filter(None, sections))


def run_check(sheet: str | Path | None, as_json: bool, overwrite: bool, **settings: Any) -> str:
    """Read a labeled directory, and report its classes, counts and problems."""
    report = csslib.check(**settings)
    if sheet or not as_json:
        from csslib.viz.contact_sheet import write_contact_sheet

        sheet = sheet or Path(tempfile.mkdtemp(prefix="csslib-")) / "contact_sheet.png"
        sheet = write_contact_sheet(report.dataset, sheet, overwrite)
    return json.dumps(report.as_json()) if as_json else f"{report}\n\nVerify that the masks match their images: {sheet}"


def run_evaluate(as_json: bool, **options: Any) -> str:
    """Evaluate a run on a labeled directory, matching classes by name."""
    from csslib.tools.mistakes import describe

    step = csslib.evaluate(**options)
    if as_json:
        return json.dumps(step)
    rows = [*step["iou"].items(), *((f"{name} (mean)", step[name]) for name in ("old", "new", "all"))]
    lines = [f"{'absent' if value is None else f'{value:.1f}':>6}  {name}" for name, value in rows]
    return "\n".join([f"IoU (%) of step {step['step']} on {step['val_images']} images", *lines, *describe(step)])


def run_predict(
    source: str,
    out: str,
    output_format: "OutputFormat",
    overwrite: bool,
    confidence: bool,
    tile: str | None,
    **options: Any,
) -> str:
    """Write masks or polygons, and overlays, for an image or a directory."""
    from csslib.tools.predict import write_predictions

    tile_size = validate({"tile": tile}).tile
    model = csslib.load(**options)
    if tile_size != "auto":
        model.tile = tile_size or None
    files = write_predictions(model, source, out, overwrite, confidence, output_format)
    labels = {"masks": f"{len(files)} masks", "labelme": f"{len(files)} labelme files", "coco": files[0].name}
    return f"Wrote {labels[output_format]}, with the class file and overlays, to {out}"


def run_extend(**options: Any) -> str:
    """Add or correct the classes of a labeled directory, as a new run."""
    run = csslib.extend(**options)
    return f"{run.extension_report()}\nThe run is in {run.path}"


def run_edit(rename: list[str], merge: list[str], **options: Any) -> str:
    """Rename, remove or merge a run's classes, as a new run."""
    merged = {name: parts.split("+") for name, parts in _parse_pairs(merge, "--merge vehicle=car+bus").items()}
    run = csslib.edit(rename=_parse_pairs(rename, "--rename cat=lynx"), merge=merged, **options)
    return f"{run.edit_report()}\nThe run is in {run.path}"


def _parse_pairs(items: list[str], example: str) -> dict[str, str]:
    pairs = dict(item.split("=", 1) for item in items if "=" in item)
    if len(pairs) < len(items):
        raise UserError(f"Write each as in {example}, and with no name twice before the =. Got: {', '.join(items)}")
    return pairs


def run_export(**options: Any) -> str:
    """Write a run's model as one ONNX file."""
    return f"Wrote {csslib.export(**options)}"
