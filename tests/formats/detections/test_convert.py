import numpy as np
from formats.writers import (
    build_frame,
    generate_scene,
    write_dataset_root,
    write_jsonl,
    write_maptr,
)

from laneweave.formats.detections.drives import read_drives


def test_convert_writes_results_as_logs_with_inline_poses(run, tmp_path):
    scene = generate_scene(is_nuscenes=True)
    results = write_maptr(scene, tmp_path)
    del scene.frames[0]
    root = write_dataset_root(scene, tmp_path)
    status, _, messages = run("convert", results, "--poses", root, "-o", tmp_path / "logs")
    assert status == 0
    assert "Dropped frames with no pose: 1" in messages
    assert "1 drive (11 frames, 33 lines)" in messages
    (direct,) = read_drives(results, poses=root)
    (converted,) = read_drives(tmp_path / "logs/scene-0001.jsonl")
    assert (converted.site, converted.tokens) == ("boston-seaport", direct.tokens)
    assert np.abs(converted.site_points_m() - direct.site_points_m()).max() < 1e-9


def test_convert_does_not_overwrite_an_input(run, tmp_path):
    log = write_jsonl(tmp_path / "a.jsonl", [build_frame(), build_frame(1, pose=None)])
    original_content = log.read_bytes()
    status, _, messages = run("convert", tmp_path, "-o", tmp_path)
    assert (status, log.read_bytes()) == (1, original_content)
    assert "a.jsonl is an input" in messages


def test_convert_reports_invalid_input_and_writes_nothing(run, tmp_path):
    log = write_jsonl(tmp_path / "a.jsonl", [build_frame()])
    status, _, messages = run("convert", log, "--poses", tmp_path / "missing.csv", "-o", tmp_path / "out")
    assert status == 1
    assert messages.startswith("Error: cannot read")
    assert not (tmp_path / "out").exists()
