import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from click.testing import CliRunner

from tests.runtime import fake
from tests.runtime.pictures import wait_until
from trt_skin.cli.main import main
from trt_skin.model import Model

REPOSITORY = Path(__file__).parents[2]


def copy_folder(source, target):
    """With today's times. Wine lacks the call that keeps the old ones."""
    return shutil.copytree(source, target, copy_function=shutil.copy)


def interrupt(process):
    """Ctrl-C. Windows sends it to a console, so a second process joins this one's own."""
    if sys.platform != "win32":
        return process.send_signal(signal.SIGINT)
    script = (
        "import ctypes; k = ctypes.windll.kernel32; k.FreeConsole(); "
        f"k.AttachConsole({process.pid}); k.SetConsoleCtrlHandler(None, 1); "
        "k.GenerateConsoleCtrlEvent(0, 0)"
    )
    return subprocess.run([sys.executable, "-c", script], check=True)


@pytest.fixture(autouse=True)
def _no_thread_is_left():
    yield
    wait_until(lambda: not any(t.name.startswith("trt-skin") for t in threading.enumerate()), 10)


@pytest.fixture(scope="session")
def fake_bundle(tmp_path_factory):
    return fake.write_bundle(tmp_path_factory.mktemp("fake"))


@pytest.fixture
def model(fake_bundle):
    with Model(fake_bundle, fake.FakeBackend()) as model:
        yield model


@pytest.fixture
def infer(fake_bundle, tmp_path, monkeypatch):
    """`trt-skin infer` on the fake back end, in this process and in `tmp_path`."""
    monkeypatch.setattr("trt_skin.model.open_backend", fake.open_backend)
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        words = ["infer", "--model", fake_bundle.folder, *arguments]
        result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
        assert status in (result.exit_code, None), result.output
        return result

    return run


@pytest.fixture
def start(fake_bundle, tmp_path):
    """The same command as a process of its own."""
    processes = []

    def run(*arguments, delay=0.0, **options):
        words = ["-m", "tests.runtime.fake", "infer", "--model", fake_bundle.folder, *arguments]
        environment = {**os.environ, "PYTHONPATH": str(REPOSITORY), "FAKE_DELAY": str(delay)}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
        pipes |= {"creationflags": getattr(subprocess, "CREATE_NO_WINDOW", 0), **options}
        processes.append(
            subprocess.Popen([sys.executable, *words], cwd=tmp_path, env=environment, **pipes)
        )
        return processes[-1]

    yield run
    for process in processes:
        with process:
            process.kill()
