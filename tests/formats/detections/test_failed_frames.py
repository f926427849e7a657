"""Frames without a detector result, and the checks that reading in memory and streaming share."""

import numpy as np
import pytest
from formats.writers import write_jsonl

from laneweave import InputError, read_drives
from laneweave.formats.detections import streaming
from laneweave.runtime.progress import skip_progress

LINE = {"category": "divider", "points": [[0, 1], [9, 1]]}
NAN_LINE = LINE | {"points": [[np.nan, 1], [9, 1]]}
FAILED = "frames in which the detector failed"


def build_frames(records):
    return [{"pose": {"x": 5 * index, "y": 0, "yaw": 0}} | record for index, record in enumerate(records)]


def stream_drives(path, **overrides):
    options = dict.fromkeys(("poses", "site", "producer", "crs", "origin")) | overrides
    source = streaming.prepare_input(path, progress=skip_progress, **options)
    assert source.log_paths == [path]
    (batch,) = streaming.group_into_batches(streaming.scan_logs(streaming.attach_default_names(source.log_paths)))
    return streaming.read_batch(batch, source.site, source.reference)[0]


@pytest.fixture(params=[read_drives, stream_drives])
def read_records(request, tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "STREAM_BYTES", 0)
    return lambda records, **options: request.param(write_jsonl(tmp_path / "a.jsonl", build_frames(records)), **options)


def test_failed_frames_are_dropped_and_empty_frames_are_retained(read_records):
    records = [{"elements": None}, {"elements": []}, {}, {"elements": [LINE]}, {"drive": "b", "elements": None}]
    (drive,) = read_records(records)
    assert drive.site_from_ego[:, 0, 3].tolist() == [5, 15]
    assert (drive.lines.frame_ids.tolist(), drive.dropped) == ([1], {FAILED: 3})


def test_frame_whose_lines_all_have_nan_has_failed(read_records):
    (drive,) = read_records([{"elements": [NAN_LINE, NAN_LINE]}, {"elements": [NAN_LINE, LINE]}])
    assert (len(drive), drive.dropped) == (1, {FAILED: 1, "lines with NaN or infinity": 3})


def test_misspelled_elements_key_is_an_error(read_records):
    with pytest.raises(InputError, match=r"a\.jsonl: every frame is missing .*`elements`"):
        read_records([{"lines": [LINE]}])


def test_log_of_only_failed_frames_is_an_error(tmp_path):
    with pytest.raises(InputError, match="failed in every frame"):
        read_drives(write_jsonl(tmp_path / "a.jsonl", build_frames([{"elements": None}])))


def test_invalid_producer_is_an_error(read_records):
    with pytest.raises(InputError, match=r"producer \(--producer\) must be one of"):
        read_records([{"elements": [LINE]}], producer="other")


def test_origin_applies_to_one_site(read_records):
    records = [{"drive": "a", "site": "north", "elements": [LINE]}, {"drive": "a", "elements": [LINE]}]
    assert len(read_records(records, origin="48,11", site="south")) == 1
    with pytest.raises(InputError, match=r"applies to one site.*north, south"):
        read_records([*records, {"drive": "b", "elements": [LINE]}], origin="48,11", site="south")
