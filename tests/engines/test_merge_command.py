"""``laneweave merge`` from files to files."""

import json
import subprocess
import sys

import pytest
from engines.scenes import STREET, assert_map_matches, build_poses_along_x, observe_scene

import laneweave as lw


def write_drive_log(path, name="a", site="town"):
    frames = observe_scene(STREET, build_poses_along_x(0, 120), seed=list(name.encode()))
    lw.write_drives([lw.Drive.from_frames(frames, name=name, site=site)], path)
    return path


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def test_merge_to_directory_writes_one_map_per_site_or_drive(run, tmp_path):
    for name, site in (("a", "north"), ("b", "north"), ("../c", "south")):
        write_drive_log(tmp_path / "in" / f"{name[-1]}.jsonl", name, site)
    status, _, stderr = run("merge", tmp_path / "in", "-o", tmp_path / "sites")
    assert status == 0
    assert "3 drives (93 frames) into 12 elements, 0.9" in stderr
    assert list_names(tmp_path / "sites") == ["north.json", "south.json"]
    assert_map_matches(lw.read_map(tmp_path / "sites/north.json"), STREET)
    run("merge", tmp_path / "in", "-o", tmp_path / "drives", "--per-drive")
    assert list_names(tmp_path / "drives") == ["%2E.%2Fc.json", "a.json", "b.json"]


def test_merge_is_deterministic_and_does_not_import_torch(run, tmp_path):
    log = write_drive_log(tmp_path / "a.jsonl")
    run("merge", log, "-o", tmp_path / "first.json")
    code = f"import sys, laneweave as lw; lw.merge_files({str(log)!r}, {str(tmp_path / 'second.json')!r})"
    assert run_python(f"{code}; print('torch' in sys.modules)") == "False\n"
    assert (tmp_path / "first.json").read_bytes() == (tmp_path / "second.json").read_bytes()


def test_cli_import_loads_neither_numpy_nor_numba():
    assert run_python("import sys, laneweave.cli.app; print({'numpy', 'numba'} & set(sys.modules))") == "set()\n"


def test_public_names_resolve():
    assert [getattr(lw, name).__name__ for name in lw.__all__] == list(lw.__all__)


def test_merge_reports_invalid_lines_and_frames_and_merges_the_rest(run, tmp_path):
    log = write_drive_log(tmp_path / "a.jsonl")
    frames = [json.loads(text) for text in log.read_text().splitlines()]
    invalid_polylines = ([[0, 0], [float("nan"), 1]], [[1, 1]], [[2, 2], [2, 2]], [[0, 0], [3000, 0]])
    frames[3]["elements"] += [{"category": "divider", "points": points} for points in invalid_polylines]
    del frames[9]["pose"]
    log.write_text("\n".join(map(json.dumps, frames)))
    status, _, stderr = run("merge", log, "-o", tmp_path / "map.json")
    assert status == 0
    for reason in ("NaN or infinity", "fewer than two points", "no length", "from the vehicle", "no pose"):
        assert f"{reason}: 1\n" in stderr
    assert_map_matches(lw.read_map(tmp_path / "map.json"), STREET)


@pytest.mark.parametrize(
    ("sites", "options", "message"),
    [
        (("north", "south"), ["-o", "map.json"], "2 sites (north, south)"),
        ((None, None), ["-o", "maps"], "--site NAME"),
        (("north", "north"), ["-o", "map.json", "--per-drive"], "makes 2 maps"),
        (("north",), ["-o", "map.shp"], "cannot write a map as .shp"),
        (("north",), ["-o", "maps", "--window", "big"], "window (--window) must be"),
        (("north",), ["-o", "maps", "--engine", "magic"], "no engine 'magic'"),
        (("north",), ["-o", "maps", "--model", "in/0.jsonl"], "as a model"),
        (("north",), ["-o", "in/0.jsonl/maps"], "cannot write"),
    ],
)
def test_merge_rejects_invalid_arguments_without_writing(run, tmp_path, monkeypatch, sites, options, message):
    monkeypatch.chdir(tmp_path)
    for index, site in enumerate(sites):
        write_drive_log(tmp_path / "in" / f"{index}.jsonl", str(index), site)
    status, _, stderr = run("merge", "in", *options)
    assert status == 1
    assert message in stderr
    assert list_names(tmp_path) == ["in"]


def test_merge_names_map_after_site_option_or_siteless_drive(run, tmp_path):
    logs = [write_drive_log(tmp_path / f"{name}.jsonl", name, None) for name in "ab"]
    run("merge", logs[0], "-o", tmp_path / "maps")
    run("merge", *logs, "--site", "town", "-o", tmp_path / "maps")
    assert lw.read_map(tmp_path / "maps/a.json").elements[0].drives == 1
    assert lw.read_map(tmp_path / "maps/town.json").elements[0].drives == 2


def test_merge_does_not_overwrite_input(run, tmp_path):
    log = write_drive_log(tmp_path / "a.jsonl").rename(tmp_path / "a.json")
    original = log.read_bytes()
    _, _, stderr = run("merge", log, "-o", log)
    assert "would be overwritten" in stderr
    assert log.read_bytes() == original


def test_merge_rejects_points_in_site_frame(run, tmp_path):
    element = {"category": "divider", "points": [[900, 1600], [920, 1600]]}
    (tmp_path / "a.jsonl").write_text(json.dumps({"pose": {"x": 900, "y": 1598, "yaw": 0}, "elements": [element]}))
    _, _, stderr = run("merge", tmp_path / "a.jsonl", "-o", tmp_path / "maps")
    assert "Points must be in metres" in stderr
