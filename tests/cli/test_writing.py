"""What commands write: an older file keeps its access, a failure is one line, and a signal leaves nothing behind."""

import contextlib
import errno
import os
import re
import resource
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from release.samples import FILES_OF_0_1, TEXTS
from rich.console import Console
from typer.testing import CliRunner

from octile.cli import app
from octile.runtime.files import write_whole

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and Triton")

ENCODER, DECODER = (f"--model {FILES_OF_0_1 / name} --device cpu" for name in ("smoothed-bert", "int8-llama"))
BUILD = f"build out --arch sm_90 --trace {FILES_OF_0_1 / 'trace.json'} --jobs 1"


@pytest.fixture(autouse=True)
def work(monkeypatch, tmp_path):
    (tmp_path / "work").mkdir()
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(os.path.abspath, sys.path)))
    monkeypatch.chdir(tmp_path / "work")
    Path("texts").write_text("\n".join(TEXTS * 3))


def run(command):
    return CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)


def in_a_process(command, **options):
    return subprocess.Popen(
        [sys.executable, "-m", "octile", *shlex.split(command)], stderr=subprocess.PIPE, text=True, **options
    )


def names():
    return sorted(os.listdir())


def test_an_older_file_keeps_its_mode_and_owner():
    path = Path("texts")
    path.chmod(0o600)
    os.utime(path, (0, 0))
    with contextlib.suppress(PermissionError):
        os.chown(path, 1234, 1234)
    before = path.stat()
    write_whole(path, b"new")
    after = path.stat()
    assert (after.st_mode, after.st_uid, after.st_gid) == (before.st_mode, before.st_uid, before.st_gid)
    assert (path.read_bytes(), after.st_mtime > 0, names()) == (b"new", True, ["texts"])


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_links_see_the_new_content(link):
    link("texts", "link")
    write_whole(Path("link"), b"new")
    assert (Path("texts").read_bytes(), Path("texts").samefile("link")) == (b"new", True)


def test_a_file_that_is_a_mount_point_is_filled(monkeypatch):
    def busy(draft, target):
        raise OSError(errno.EBUSY, "Device or resource busy")

    monkeypatch.setattr(Path, "replace", busy)
    write_whole(Path("texts"), b"new")
    assert (Path("texts").read_bytes(), names()) == (b"new", ["texts"])


def test_a_pipe_is_written_and_not_replaced():
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_whole(Path("pipe"), b"new")
        assert (reader.read(), Path("pipe").is_fifo()) == (b"new", True)


@contextlib.contextmanager
def files_of_at_most(size):
    """A longer write fails, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture
def llama(tmp_path):
    from support.tiny_models import new_decoder, saved

    return saved(new_decoder(), tmp_path / "llama")


@pytest.fixture
def _no_compiling(monkeypatch):
    from support.packs import binary

    monkeypatch.setattr("octile.runtime.packs.builder.look_up", lambda key: binary(key * 8))


@pytest.mark.usefixtures("_no_compiling")
@pytest.mark.parametrize(
    "command",
    [
        f"embed texts -o out {ENCODER}",
        "quantize {llama} out",
        "bench accuracy texts --save out --model {llama}",
        f"bench chart {FILES_OF_0_1 / 'report.json'} --out out.svg",
        BUILD,
    ],
    ids=lambda command: command.partition(" /")[0],
)
def test_a_full_disk(llama, command):
    with files_of_at_most(200):
        result = run(command.format(llama=llama))
    assert (result.exit_code, names()) == (1, ["texts"])
    assert re.fullmatch(r"Error: cannot write out(\.svg)?: File too large\n", result.stderr)


@pytest.mark.parametrize(
    "command",
    [
        "--help",
        f"kernels {FILES_OF_0_1 / 'pack'}",
        f"embed texts {ENCODER}",
        f"generate cat --max-new-tokens 1 {DECODER}",
    ],
    ids=lambda command: command.split()[0],
)
@pytest.mark.parametrize("closed", [False, True], ids=["full", "closed"])
def test_standard_output_that_takes_nothing(capsys, monkeypatch, command, closed):
    monkeypatch.setattr("octile.cli._kernels.stdout", Console())  # a console keeps the text that it failed to write
    with (
        open("/dev/full", "w") as full,
        contextlib.redirect_stdout(None if closed else full),
        pytest.raises(SystemExit, match="1"),
    ):
        app(shlex.split(command))
    cause = "not writable" if closed else "No space left on device"
    assert capsys.readouterr().err == f"Error: cannot write standard output: {cause}\n"


@pytest.mark.thorough
def test_a_full_standard_output_is_not_reported_again_at_exit():
    with open("/dev/full", "w") as full, in_a_process("--help", stdout=full) as process:
        assert process.stderr.read() == "Error: cannot write standard output: No space left on device\n"
    assert process.returncode == 1


def test_a_reader_that_stops_early_is_no_error_to_print(capsys, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    monkeypatch.setattr(sys, "stderr", sys.stderr)  # typer replaces it
    with open(writer, "w") as pipe, contextlib.redirect_stdout(pipe), pytest.raises(SystemExit, match="1"):
        app(shlex.split(f"embed texts {ENCODER}"))
    assert not capsys.readouterr().err


@pytest.mark.usefixtures("_no_compiling")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP], ids=lambda number: number.name)
@pytest.mark.parametrize("command", ["quantize {llama} out", BUILD], ids=["quantize", "build"])
def test_a_signal_leaves_no_draft(llama, monkeypatch, command, number):
    """A second signal arrives while the draft is being removed."""

    def signalled(function):
        def call(*args, **keywords):
            if any(Path().glob(".octile-*/*/*")):
                assert callable(signal.getsignal(number))  # or the signal would end the tests
                signal.raise_signal(number)
            return function(*args, **keywords)

        return call

    monkeypatch.setattr(Path, "write_bytes", signalled(Path.write_bytes))
    monkeypatch.setattr(shutil, "rmtree", signalled(shutil.rmtree))
    before = signal.signal(number, signal.SIG_DFL)
    try:
        assert (run(command.format(llama=llama)).exit_code, names()) == (128 + number, ["texts"])
        assert signal.getsignal(number) == signal.SIG_DFL
    finally:
        signal.signal(number, before)


@pytest.mark.thorough
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_signal_leaves_no_workers(tmp_path, monkeypatch, number):
    """Workers inherit standard error, so it ends only when the last of them has."""
    monkeypatch.setenv("OCTILE_CACHE", str(tmp_path / "cache"))
    with in_a_process(BUILD) as process:
        while process.poll() is None and not any(tmp_path.glob("cache/*.kernel")):
            time.sleep(0.01)
        process.send_signal(number)
        _, errors = process.communicate(timeout=120)
    assert (process.returncode, "Traceback" in errors, names()) == (
        143 if number == signal.SIGTERM else -9,
        False,
        ["texts"],
    )
