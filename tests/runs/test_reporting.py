"""What training reports: callbacks, progress, each class's IoU, and how to resume."""

import io
import logging
import shutil
import sys

import pytest
import torch

import csslib
from csslib import results
from csslib.errors import UserError
from csslib.runs.loss_log import GPU_READ_INTERVAL, LossLog
from csslib.runtime import progress
from csslib.runtime.callbacks import Callback, TensorBoardCallback
from csslib.runtime.hardware import DeviceContext


class Recorder(Callback):
    def __init__(self):
        self.iterations = []
        self.steps = []
        self.end_count = 0

    def on_iteration_end(self, step, phase, iteration, terms):
        self.iterations.append({"step": step, "phase": phase, "iteration": iteration, **terms})

    def on_step_end(self, step, scores):
        self.steps.append(scores)

    def on_train_end(self):
        self.end_count += 1


class RaiseInStep1(Callback):
    def __init__(self, error):
        self.error = error

    def on_iteration_end(self, step, phase, iteration, terms):
        if step == 1:
            raise self.error


def assert_recorded(recorder, run):
    expected = [row.dropna().to_dict() for _, row in run.losses.drop(columns="seconds").iterrows()]
    for actual_row, expected_row in zip(recorder.iterations, expected, strict=True):
        assert actual_row.pop("phase") == expected_row.pop("phase")
        assert actual_row == pytest.approx(expected_row, rel=1e-5)
    assert recorder.steps == run.steps and recorder.end_count == 1


@pytest.mark.parametrize("shares_first_step", [False, True])
def test_callbacks_receive_every_iteration_and_step_once(tiny, tmp_path, monkeypatch, shares_first_step):
    monkeypatch.setenv("CSSLIB_RUNS", str(tmp_path))
    settings = tiny | {"last_step": 1, "out": None if shares_first_step else tmp_path / "run"}
    recorder = Recorder()
    run = csslib.train(**settings, callbacks=[recorder])
    assert_recorded(recorder, run)
    assert run.losses.phase.nunique() > 1
    assert csslib.train(**settings).path == run.path  # callbacks are not part of the identity


@pytest.mark.parametrize("callbacks", [[print], Recorder(), [Recorder]], ids=["function", "no list", "class"])
def test_invalid_callbacks_are_rejected(tiny, callbacks):
    with pytest.raises(UserError, match="callbacks must be a list"):
        csslib.train(**tiny, callbacks=callbacks)


def test_tensorboard_callback_writes_terms_and_scores(tiny, tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    callback = TensorBoardCallback(tmp_path / "run" / "tensorboard")
    run = csslib.train(**tiny, last_step=1, out=tmp_path / "run", callbacks=[callback])
    events = reader.EventAccumulator(str(callback.log_directory)).Reload()
    for tag, expected in {
        "step_1/main/kd": run.losses.query("step == 1 and phase == 'main'").set_index("iteration").kd,
        "miou/all": run.scores["all"],
        "iou/disc": run.iou.disc,
    }.items():
        assert {event.step: event.value for event in events.Scalars(tag)} == pytest.approx(expected.to_dict(), rel=1e-5)


def test_tensorboard_is_optional(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    with pytest.raises(UserError, match="pip install tensorboard"):
        TensorBoardCallback(tmp_path)


def test_log_lines_name_the_phase_and_show_the_weighted_loss(tiny, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", -1)
    run = csslib.train(**tiny, method="mib", weights={"kd": 7}, last_step=1, out=tmp_path)
    first = run.losses.query("step == 1 and phase == 'main'").iloc[0]
    (line,) = [message for message in caplog.messages if message.startswith("step 1 main: 1/")]
    assert float(line.split("loss ")[1].split(",")[0]) == pytest.approx(first.segmentation + 7 * first.kd, rel=1e-3)
    assert all(f"step 1 {phase}: 1/" in caplog.text for phase in run.losses.query("step == 1").phase)


def test_terminal_bar_shows_the_title_and_the_running_loss(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := io.StringIO())
    terminal.isatty = lambda: True
    display = progress.Progress("step 2 main", range(3, 10))
    for loss in (2.0, 1.0):
        display.add_loss(loss)
        display.advance()
    display.bar.refresh()
    display.close()
    assert all(text in terminal.getvalue() for text in ("step 2 main", "5/10", "loss 1.9"))


def test_gpu_losses_are_read_once_an_interval(tmp_path):
    log = LossLog(tmp_path, 0, DeviceContext(torch.device("cuda"), False))
    iterations = range(1, GPU_READ_INTERVAL + 4)
    reads = [log.append("main", i, {"loss": torch.tensor(i)}, 0, flush=i == iterations[-1]) for i in iterations]
    assert [len(read) for read in reads if read] == [GPU_READ_INTERVAL, 3]
    assert [loss for read in reads for loss in read] == [(i, {"loss": i}) for i in iterations]


def test_messages_are_printed_unless_logging_is_configured(capsys, monkeypatch):
    logger = logging.getLogger("csslib")
    assert (logger.handlers, logger.propagate) == ([], True)
    progress.log.info("100% unconfigured")
    monkeypatch.setattr(logger, "handlers", [logging.StreamHandler(stream := io.StringIO())])
    progress.log.info("configured")
    assert ("".join(capsys.readouterr()), stream.getvalue()) == ("100% unconfigured\n", "configured\n")


def test_train_reports_each_class_and_warns_about_failed_ones(tiny_for, tmp_path, caplog):
    run = csslib.train(**tiny_for("finetune", task=None, iterations=30), out=tmp_path)
    iou = run.steps[0]["iou"]
    for text in (caplog.text, repr(run), run._repr_html_()):
        assert all(f"{name} {value:.1f}" in text for name, value in iou.items() if value is not None)
    (warning,) = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert {name for name in iou if name in warning} == {
        name for name in iou if iou[name] is not None and iou[name] < 5
    }
    assert warning in repr(run) and iou["background"] > 50


def test_warning_distinguishes_forgotten_classes_and_skips_absent_ones(trained):
    run = csslib.open_run(trained.path)
    run.steps = [{"iou": {"disc": 80}}, {"iou": {"disc": 1, "square": 0, "ring": None, "cross": 6}}]
    assert "earlier step: disc. Never learned: square. " in run.format_failed_classes()
    run.steps.pop()
    assert run.format_failed_classes() == ""


@pytest.mark.parametrize("error", [KeyboardInterrupt(), UserError("Retry.")], ids=repr)
def test_stopped_overwrite_says_to_omit_overwrite_and_then_resumes(tiny, trained, tmp_path, error):
    settings = tiny | {"out": shutil.copytree(trained.path, tmp_path / "run"), "last_step": 1}
    with pytest.raises(type(error)) as raised:
        csslib.train(**settings, overwrite=True, callbacks=[RaiseInStep1(error)])
    assert "without overwrite=True" in "".join(raised.value._render_traceback_())
    recorder = Recorder()
    csslib.train(**settings, callbacks=[recorder])
    assert [scores["step"] for scores in recorder.steps] == [1]


def test_run_with_a_renamed_background_is_finished_and_keeps_its_scores(trained, tmp_path):
    edited = csslib.edit(trained, rename={"background": "ground"}, out=tmp_path / "edited")
    assert edited.scores.background.iloc[-1] == trained.scores.background.iloc[-1] > 0
    assert "stopped" not in results.table([trained, edited]).to_string()


@pytest.mark.slow
def test_callbacks_and_errors_reach_the_caller_from_worker_processes(tiny_for, tmp_path, caplog):
    recorder = Recorder()
    settings = tiny_for(device="cpu", processes=2, out=tmp_path, last_step=0)
    run = csslib.train(**settings, callbacks=[recorder])
    assert_recorded(recorder, run)
    assert caplog.text.count("step 0 finished") == 1 and "iterations" in run.record["given"]
    assert "lr" not in run.record["given"]
    (tmp_path / "checkpoint.safetensors").write_text("damaged")
    with pytest.raises(UserError, match="checkpoint.safetensors is missing, truncated or damaged"):
        csslib.train(**settings | {"last_step": 1})
