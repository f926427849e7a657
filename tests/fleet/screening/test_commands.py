import pytest
from fleet.screening.curves import build_drive

import laneweave as lw
from laneweave.simulation.faults import CONVENTION_FAULTS

COMMANDS = pytest.mark.parametrize(
    "command",
    [
        "merge {input} -o {out}",
        "merge {input} -o {out} --per-drive",
        "merge {input} -o {out} --tile 320",
        "store add {out} {input}",
    ],
)
FAULTY = CONVENTION_FAULTS["yaw is a compass heading"](build_drive(name="faulty"))


def run_on_drives(run, directory, command, drives):
    lw.write_drives(drives, directory / "drives")
    paths = {"input": directory / "drives", "out": directory / "out"}
    status, output, errors = run(*(word.format(**paths) for word in command.split()))
    return status, " ".join((output + errors).split())


@COMMANDS
def test_command_refuses_a_faulty_drive(run, tmp_path, command):
    status, text = run_on_drives(run, tmp_path, command, [FAULTY])
    assert status
    assert "drive 'faulty' is refused" in text
    assert "pi/2 - yaw" in text


@COMMANDS
def test_command_reports_findings_and_merges_the_other_drives(run, tmp_path, command):
    status, text = run_on_drives(run, tmp_path, command, [FAULTY, build_drive(name="late", seed=1, pose_lead_s=0.5)])
    assert not status
    assert "Left out drive 'faulty'" in text
    assert "drive 'late': its poses were 0.50 s ahead of its detections" in text
