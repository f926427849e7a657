"""Behaviour that all commands share: signals, closed streams and unwritable outputs."""

import os
import signal
import subprocess
import sys

import pytest

# Adds a command that receives a signal halfway through writing a file.
WRITER_SCRIPT = """
import signal, sys, time
from laneweave.cli.app import app, main
from laneweave.runtime.filesystem import replace_atomically

def signal_once():
    signal.raise_signal(int(sys.argv[2]))

def signal_twice():
    try:
        signal_once()
    finally:
        signal_once()
        print("cleaned up")

def convert_interrupt():
    try:
        signal_once()
    except KeyboardInterrupt:
        raise SystemError from None

class SignalOnDelete:
    def __del__(self):
        signal_once()

def signal_in_destructor():
    SignalOnDelete()
    while True:
        time.sleep(0.01)

@app.command("write")
def write_file(number: int, scenario: str):
    with replace_atomically("map.json") as path:
        path.write_text("new")
        globals()[scenario]()

main()
"""


def run_python(code, *arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "timeout": 120} | options
    return subprocess.run([sys.executable, "-c", code, *map(str, arguments)], **options)


def run_writer(directory, number, scenario, initial_handler):
    """Return the exit status, standard output, standard error, and the directory's files with their contents."""
    (directory / "map.json").write_text("old")
    prelude = f"import signal; signal.signal({int(number)}, signal.{initial_handler})"
    process = run_python(prelude + WRITER_SCRIPT, "write", int(number), scenario, cwd=directory)
    contents = {path.name: path.read_text() for path in directory.iterdir()}
    return process.returncode, process.stdout, process.stderr, contents


@pytest.mark.parametrize(
    ("number", "scenario", "expected_stdout"),
    [
        (signal.SIGTERM, "signal_once", ""),
        (signal.SIGINT, "signal_twice", "cleaned up\n"),
        (signal.SIGHUP, "convert_interrupt", ""),
        (signal.SIGINT, "signal_in_destructor", ""),
    ],
)
def test_signal_stops_command_without_traceback_and_preserves_output(tmp_path, number, scenario, expected_stdout):
    expected = (128 + number, expected_stdout, "Stopped\n", {"map.json": "old"})
    assert run_writer(tmp_path, number, scenario, "SIG_DFL") == expected


def test_ignored_sighup_does_not_stop_command(tmp_path):
    assert run_writer(tmp_path, signal.SIGHUP, "signal_once", "SIG_IGN") == (0, "", "", {"map.json": "new"})


@pytest.mark.parametrize(
    ("closed_stream", "expected"), [("stdout", (1, None, "message\n")), ("stderr", (0, "result\n", None))]
)
def test_closed_pipe_prints_no_error(monkeypatch, closed_stream, expected):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    code = (
        "from laneweave.cli.app import app, main; from laneweave.cli.console import print_message, print_result\n"
        "app.command('print')(lambda: (print_message('message'), print_result('result'))); main()"
    )
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor) as pipe:
        process = run_python(code, "print", **{closed_stream: pipe})
    assert (process.returncode, process.stdout, process.stderr) == expected


@pytest.mark.parametrize(
    "command",
    [
        "convert missing.jsonl -o file",
        "convert missing.json --drives missing.jsonl -o file/map.osm",
        "view --drives missing.jsonl -o directory.png",
        "simulate --map missing.osm -o file",
        "demo -o file",
        "merge missing.jsonl -o file/map.json",
        "store export missing -o file",
        "diff missing.json missing.json -o directory.png",
    ],
)
def test_unwritable_output_is_rejected_before_input_is_read(run, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("laneweave.workflows.demo.generate_town", None)
    (tmp_path / "file").touch()
    (tmp_path / "directory.png").mkdir()
    status, _, stderr = run(*command.split())
    assert status == 1
    assert stderr.startswith(f"Error: cannot write {command.split()[-1]}: ")
