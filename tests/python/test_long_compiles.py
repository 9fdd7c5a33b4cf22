"""A long compilation can be watched and stopped, and many plans share their threads."""

import io
import logging
import os
import signal
import threading
from pathlib import Path

import pytest
import torch

import gradplan
from gradplan import _native, _progress


def chain(x):
    for width in range(40, 44):
        x = (x @ torch.ones(x.shape[1], width)).tanh()
    return x


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("GRADPLAN_CACHE_DIR", str(tmp_path))


def test_ctrl_c_returns_at_once_and_cancels_the_compiler(monkeypatch, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with none
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    """The compiler is held back until Ctrl-C has arrived, so no clock decides the test."""
    interrupted, failures, threads = threading.Event(), [], []

    def run_late(work, doing, cancel):
        def late():
            threads.append(threading.current_thread())
            os.kill(os.getpid(), signal.SIGINT)
            assert interrupted.wait(60)
            try:
                return work()
            except gradplan.Error as error:
                failures.append(str(error))

        return _progress.run_watched(late, doing, cancel)

    with monkeypatch.context() as patch:
        patch.setattr(_native, "run_watched", run_late)
        with pytest.raises(KeyboardInterrupt):
            gradplan.compile_function(chain, (torch.ones(8, 8),))
    interrupted.set()
    threads[0].join()
    assert "cancelled" in failures[0]
    x = torch.ones(8, 8)
    torch.testing.assert_close(gradplan.compile_function(chain, (x,))(x), chain(x))


@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_a_terminal_shows_progress(is_terminal, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setattr(_progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(_progress, "_REFRESH_SECONDS", 0.001)
    gradplan.compile_function(chain, (torch.ones(8, 8),))
    assert ("gradplan: compiling for" in screen.getvalue()) if is_terminal else not screen.getvalue()


def test_the_log_has_the_time_of_each_pass(caplog):
    with caplog.at_level(logging.DEBUG, "gradplan"):
        gradplan.compile_function(chain, (torch.ones(8, 8),))
    assert "  differentiate\n" in caplog.text


def thread_count():
    return len(list(Path("/proc/self/task").iterdir()))


def test_more_plans_start_no_more_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    step = gradplan.compile_function(lambda x: (x @ x.T).sum(), (torch.ones(200, 64),), max_threads=3)
    step(torch.ones(200, 64))
    before = thread_count()
    for rows in range(201, 205):
        assert step(torch.ones(rows, 64)) == rows * rows * 64
    assert thread_count() <= before + 1  # the compiler's may still be ending
