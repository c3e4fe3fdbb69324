"""What a user is told when a run waits, stops, resumes or is only loaded."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from filelock import FileLock

import csslib
from csslib import protocol
from csslib.runs.writer import LOCK


@pytest.fixture
def settings(tiny_for, tmp_path, monkeypatch):
    monkeypatch.setenv("CSSLIB_RUNS", str(tmp_path))
    return tiny_for("finetune", later_warmup=0)


def test_stopped_resumed_and_loaded_are_one_line_each_with_the_path(settings, tmp_path, monkeypatch, caplog):
    out, train_step = tmp_path / "run", protocol.train_step

    def interrupt_step_1(index, *arguments):
        if index:
            raise KeyboardInterrupt
        return train_step(index, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as interrupt:
        patch.setattr(protocol, "train_step", interrupt_step_1)
        csslib.train(**settings, out=out)
    assert interrupt.value._render_traceback_() == [f"Stopped {out}. Run it again to resume."]
    for _ in range(2):
        csslib.train(**settings, out=out)
    assert [line for line in caplog.messages if str(out) in line] == [
        f"Resuming {out} in step 1.",
        f"Loaded {out}. overwrite=True retrains it.",
    ]


def test_a_run_with_no_out_waits_for_its_other_writer_and_one_with_an_out_is_rejected(settings, caplog):
    path = csslib.train(**settings, last_step=0).path
    with ThreadPoolExecutor(1) as pool, FileLock(path / LOCK):
        with pytest.raises(csslib.UserError, match="Another process is writing"):
            csslib.train(**settings, out=path)
        waiting = pool.submit(csslib.train, **settings, last_step=1)
        while f"Waiting for another process, which is training {path}." not in caplog.messages and not waiting.done():
            time.sleep(0.05)
        assert not waiting.done()
    assert (waiting.result().path, len(waiting.result().steps)) == (path, 2)


def test_a_notebook_shows_a_user_s_error_as_its_message_alone():
    with pytest.raises(csslib.UserError) as raised:
        csslib.plan(data="shapes", metod="mib")
    assert raised.value._render_traceback_() == [str(raised.value)]
