"""Read OpenDRIVE files with CARLA, ASAM's checker and SUMO, in the separate environment that ``make test`` creates."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

ENVIRONMENT = Path(sys.prefix, "opendrive")
needs_opendrive_readers = pytest.mark.skipif(
    not (ENVIRONMENT / "installed").exists(),
    reason="make test installs CARLA, ASAM's checker and SUMO only on x86-64 Linux, with Python 3.11 or 3.12",
)


def run_report(script_name, *paths):
    command = [ENVIRONMENT / "bin/python", "-I", Path(__file__).with_name(script_name), *paths]
    return json.loads(subprocess.check_output(command, text=True).splitlines()[-1])


def run_netconvert(path):
    """Return the root of SUMO's network. Each of its lanes has the parameter ``origId``: "<road id>_<lane id>"."""
    network_path = path.with_suffix(".net.xml")
    options = [
        "--no-turnarounds",
        "--output.original-names",
        "--offset.disable-normalization",
        "--xml-validation=never",
    ]
    subprocess.run(
        [ENVIRONMENT / "bin/netconvert", "--opendrive-files", path, "-o", network_path, *options],
        check=True,
        capture_output=True,
    )
    return ElementTree.parse(network_path).getroot()


def read_lane_indices(path):
    """Return, by road id and lane id, the indices of the map's lanes that each OpenDRIVE lane consists of."""
    return {
        (int(road.get("id")), int(lane.get("id"))): [
            int(data.get("value")) for data in lane.findall("userData[@code='laneweave:lane']")
        ]
        for road in ElementTree.parse(path).findall("road")
        for lane in road.iter("lane")
    }
