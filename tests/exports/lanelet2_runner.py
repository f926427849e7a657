"""Load exports with the lanelet2 package, in the separate environment that ``make test`` creates for it."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import laneweave as lw

ENVIRONMENT = Path(sys.prefix, "lanelet2")
needs_lanelet2 = pytest.mark.skipif(
    not (ENVIRONMENT / "installed").exists(),
    reason="make test installs lanelet2 only on x86-64 Linux, with Python 3.11, 3.12 or 3.13 on the path",
)


def run_lanelet2_report(map_, directory, routes=(), *, lane_changes=False, autoware=False):
    """Export ``map_``, load it with its projector file as Autoware does, and return lanelet2_report.py's output.

    ``routes`` holds (start, goal) pairs of lane indices.
    """
    path = Path(directory, "map.osm")
    lw.write_map(map_, path, autoware=autoware)
    projector = dict(re.findall(r"(\w+): (\S+)", path.with_name("map_projector_info.yaml").read_text()))
    assert projector["projector_type"] == "LocalCartesianUTM"
    request = {
        "path": str(path),
        "latitude": float(projector["latitude"]),
        "longitude": float(projector["longitude"]),
        "lane_changes": lane_changes,
        "routes": [list(map(int, pair)) for pair in routes],
    }
    command = [ENVIRONMENT / "bin/python", "-I", Path(__file__).with_name("lanelet2_report.py")]
    report = json.loads(subprocess.check_output(command, input=json.dumps(request), text=True))
    errors = _remove_autoware_rule_errors(report["errors"]) if autoware else report["errors"]
    assert not errors, errors
    return report


def _remove_autoware_rule_errors(errors):
    """Only Autoware's build of the library knows the rules ``crosswalk`` and ``road_marking``."""
    rule_ids = re.findall(r"primitive (\d+): .*implements rule (?:crosswalk|road_marking)", "\n".join(errors))
    pattern = "|".join(["^Errors o", *(rf"primitive {rule_id}:|get id {rule_id} " for rule_id in rule_ids)])
    return [error for error in errors if not re.search(pattern, error)]
