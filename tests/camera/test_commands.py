"""The ``perceive`` and ``train camera`` commands."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from camera.builders import TINY_SETTINGS, build_steps

import laneweave as lw
from laneweave.camera.checkpoint import load_model


def format_options(flag, values):
    return [argument for name, value in values.items() for argument in (flag, f"{name}={value}")]


def run_perceive_and_merge(run, root, tmp_path, *options):
    """Check that the drive logs match the camera logs and merge into a map per site. Return perceive's stderr."""
    status, _, stderr = run("perceive", root, "-o", tmp_path / "drives", *options)
    assert status == 0
    merge_status, _, _ = run("merge", tmp_path / "drives", "-o", tmp_path / "maps", "--engine", "geometric")
    assert merge_status == 0
    drives = sorted(lw.read_drives(tmp_path / "drives"), key=lambda drive: drive.name)
    logs = lw.read_camera_logs(root)
    for drive, log in zip(drives, logs, strict=True):
        assert (drive.name, drive.site) == (log.name, log.site)
        assert len(drive.lines) >= len(drive)
        assert drive.timestamps_ns.tolist() == [frame.timestamp_ns for frame in log.frames]
        assert drive.site_from_ego == pytest.approx(np.array([frame.site_from_ego for frame in log.frames]), abs=1e-3)
    assert {path.stem for path in (tmp_path / "maps").iterdir()} == {log.site for log in logs}
    return stderr


def test_train_uses_train_split_and_perceive_uses_requested_split(run, dataset_root, tmp_path, segmenter_directory):
    model = tmp_path / "model"
    options = [*format_options("--set", TINY_SETTINGS), *format_options("--steps", build_steps(fusion=1))]
    status, _, stderr = run("train", "camera", dataset_root, "-o", model, *options, "--segmenter", segmenter_directory)
    assert status == 0
    assert "Dropped logs outside the split train: 4" in stderr
    assert "Read 4 logs (8 frames)" in stderr
    assert "own trajectory for helpers: 0 of 8" in stderr
    assert "Final training loss: fusion" in stderr
    assert load_model(model).settings.segmenter == segmenter_directory

    drives = tmp_path / "drives"
    options = ["--model", model, "--split", "val", "--policy", "closest"]
    status, _, stderr = run("perceive", dataset_root, "-o", drives, *options)
    assert status == 0
    assert sorted(path.name for path in drives.iterdir()) == [f"val-0000-pass-0{n}.jsonl" for n in range(4)]


def test_perceive_output_for_rendered_logs_can_be_merged(run, dataset_root, tmp_path):
    assert "of 8 drives" in run_perceive_and_merge(run, dataset_root, tmp_path, "--model", "rendered-only")


def test_perceive_output_for_real_logs_can_be_merged(run, shared, model_directory, tmp_path):
    stderr = run_perceive_and_merge(run, shared / "data/nuscenes-mini", tmp_path, "--model", model_directory)
    assert "own trajectory for helpers: 81 of 81" in stderr


def test_train_reports_missing_train_split(run, shared, tmp_path):
    status, _, stderr = run("train", "camera", shared / "data/nuscenes-mini", "-o", tmp_path / "model")
    assert status == 1
    assert "no log is in the split 'train', only in val: name one with --split" in stderr


def test_perceive_with_small_model_imports_neither_transformers_nor_accelerate(
    dataset_root, logs, model_directory, tmp_path
):
    token = logs[0].frames[0].token
    arguments = ["perceive", dataset_root, "--model", model_directory, "--picture", token, "-o", "a.png"]
    code = (
        "import sys; from laneweave import *; print('torch' in sys.modules); from laneweave.cli.app import app; "
        "app(standalone_mode=False); print({'transformers', 'accelerate'} & set(sys.modules))"
    )
    process = subprocess.run([sys.executable, "-c", code, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert process.stdout == "False\nset()\n", process.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["a.png"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("perceive -o file", "cannot write file: it is a file"),
        ("perceive -o file/below", "cannot write file/below"),
        ("perceive -o out -k 9", "from 0 to 8, got 9"),
        ("perceive -o out --policy best", "must be one of ovs, closest, random, got 'best'"),
        ("perceive -o out --split dev", "must be train, val or test"),
        ("perceive -o out --by-ground", "no site is large enough"),
        ("perceive -o out --device abacus", "cannot use the device"),
        ("perceive -o out --model nowhere", "there is no nowhere"),
        ("perceive -o out --segmenter nowhere", "there is no nowhere"),
        ("perceive -o out --backbone file", "cannot read the backbone file"),
        ("perceive -o out.png --model rendered-only --picture unknown", "no frame has the token 'unknown'"),
        ("perceive -o out --picture unknown", "must have the suffix .png"),
        ("train camera -o file", "is a file"),
        ("train camera -o file/below", "cannot write"),
        ("train camera --preset huge", "no preset 'huge'"),
        ("train camera --towns 2", "applies to the preset surfaces only"),
        ("train camera --preset surfaces --towns -1", "must be from 0 to 10,000"),
        ("train camera --preset surfaces --segmenter name", "only semantics=own"),
        ("train camera --steps 5", "--steps takes STAGE=N"),
        ("train camera --steps fusion=many", "got 'fusion=many'"),
        ("train camera --steps warm=5", "for the stages encoder"),
        ("train camera --set width", "--set takes NAME=VALUE"),
        ("train camera --set colour=red", "colour"),
        ("train camera --set width=-8", "width"),
        ("train camera --seed -1", "seed (--seed) must be from 0"),
        ("train camera --truth nowhere", "no truth file"),
        ("train camera --start nowhere", "there is no nowhere"),
    ],
)
def test_invalid_option_fails_before_encoding_or_writing(
    run, dataset_root, tmp_path, monkeypatch, encoded_frames, command, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    status, _, stderr = run(*command.split(), dataset_root)
    assert status == 1
    assert message in stderr.partition("Error: ")[2]
    assert not encoded_frames
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_train_camera_rejects_log_without_ground_truth(logs, tmp_path):
    with pytest.raises(lw.InputError, match=f"{logs[1].name}.*--truth"):
        lw.train_camera([logs[0], replace(logs[1], truth=None)], tmp_path)


@pytest.mark.parametrize("command", ["perceive root -o out", "train camera root"])
def test_command_names_the_extra_when_pytorch_is_missing(run, monkeypatch, command):
    monkeypatch.setitem(sys.modules, "torch", None)
    for name in ("perceive", "train_camera"):  # The check runs on first access, and earlier tests cached these names.
        monkeypatch.delitem(vars(lw), name, raising=False)
    status, _, stderr = run(*command.split())
    assert status == 1
    assert "pip install '.[camera]'" in stderr
