"""The demo: simulate a town and a fleet, then merge, evaluate and render the map."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from laneweave.evaluation import Evaluation, evaluate
from laneweave.fleet.pipeline import merge
from laneweave.formats.maps.dispatch import write_map
from laneweave.formats.maps.overwrite import check_map_output
from laneweave.model import Map
from laneweave.runtime.filesystem import PathLike
from laneweave.runtime.progress import Progress, skip_progress
from laneweave.simulation.detector.config import Detector
from laneweave.simulation.fleet import Simulation, check_simulation_output, list_drive_names, simulate, write_simulation
from laneweave.simulation.town import generate_town
from laneweave.visualization.overwrite import check_view_output
from laneweave.workflows.view import view

MAP_FILE_NAME = "map.json"
HTML_FILE_NAME = "map.html"
IMAGE_FILE_NAME = "before-after.png"
TOWN_SIZE_M = 220.0
DRIVE_COUNT = 20
IMAGE_HALF_SIZE_M = np.array([60.0, 45.0])


@dataclass(frozen=True, eq=False)
class DemoResult:
    """The simulated input, the merged map, and its scores against the ground truth."""

    simulation: Simulation
    map: Map
    evaluation: Evaluation


def run_demo(out: PathLike = "demo", *, seed: int = 0, progress: Progress = skip_progress) -> DemoResult:
    """Write the simulated drives, their ground truth, and the map as JSON, HTML and PNG to the directory ``out``."""
    output_directory = Path(out)
    check_simulation_output(output_directory, list_drive_names(DRIVE_COUNT))
    check_map_output(output_directory / MAP_FILE_NAME, is_merged=True)
    check_view_output(output_directory / HTML_FILE_NAME)
    check_view_output(output_directory / IMAGE_FILE_NAME)
    town = generate_town(seed, size_m=TOWN_SIZE_M)
    simulation = simulate(town, drives=DRIVE_COUNT, seed=seed, detector=Detector(), progress=progress)
    write_simulation(simulation, output_directory, progress=progress)
    map_ = merge(simulation.drives)
    write_map(map_, output_directory / MAP_FILE_NAME)
    view(map_, output_directory / HTML_FILE_NAME, drives=simulation.drives, truth=simulation.truth)
    image_area_m = _find_densest_area_m(simulation.truth)
    view(map_, output_directory / IMAGE_FILE_NAME, drives=simulation.drives, area_m=image_area_m)
    return DemoResult(simulation, map_, evaluate(map_, simulation.truth))


def _find_densest_area_m(truth: Map) -> list[float]:
    """Return ``[x_min, y_min, x_max, y_max]`` around the most elements. At a town's scale, errors are invisible."""
    centroids_m = np.array([element.points[:, :2].mean(axis=0) for element in truth.elements])
    is_neighbor = (np.abs(centroids_m[:, None] - centroids_m) < 0.8 * IMAGE_HALF_SIZE_M).all(axis=2)
    center_m = centroids_m[is_neighbor[is_neighbor.sum(axis=1).argmax()]].mean(axis=0)
    return [*(center_m - IMAGE_HALF_SIZE_M).tolist(), *(center_m + IMAGE_HALF_SIZE_M).tolist()]
