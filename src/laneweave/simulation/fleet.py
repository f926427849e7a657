"""Simulation of a fleet: its routes, its detections and the matching ground truth, in memory and as files."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from pathlib import Path

import msgspec
import numpy as np

from laneweave.formats.detections.drives import write_drives
from laneweave.formats.detections.overwrite import check_named_logs_output
from laneweave.formats.maps.map_json import write_map
from laneweave.formats.maps.overwrite import check_map_output
from laneweave.geometry.footprints import compute_footprints
from laneweave.geometry.polyline import compute_arc_lengths_m
from laneweave.model import Drive, Lines, Map, Window, World
from laneweave.model.arrays import Floats, Ints
from laneweave.model.pose import build_planar_poses
from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import PathLike, check_writable, write_atomically
from laneweave.runtime.overwrite import check_signature
from laneweave.runtime.progress import Progress, skip_progress
from laneweave.simulation import corruptions
from laneweave.simulation.detector.config import Detector, sample_detector
from laneweave.simulation.detector.pipeline import add_attributes, detect_lines
from laneweave.simulation.detector.topology_perturbations import sample_hypothesis_graph
from laneweave.simulation.ground_truth import GroundTruthIndex, compute_route_region, get_truth_index
from laneweave.simulation.noise import Noise
from laneweave.simulation.town import generate_town
from laneweave.simulation.traffic import MAX_DURATION_S, drive_route

PRESETS = ("realistic", "paper")
MAX_DRIVES = 10_000
MAX_FRAMES = 200_000
MAX_POSE_ERROR_M = 20.0
RECORDED_RATE_HZ = 10.0
_GRAPH_MARGIN_M = 12.0
_DAY_NS = 86_400 * 10**9
_TRUE_IDS_SIGNATURE = rb"\[\[[-\d,\[\]]*\s*$"
_SETTINGS_SIGNATURE = rb'\{\n  "window": \{\n    "x_min_m": [^{}]*\},\n  "detector": '


@dataclass(frozen=True, eq=False)
class Route:
    """The true (F, 4, 4) poses of a vehicle, and their (F,) times."""

    site_from_ego: Floats
    times_s: Floats


@dataclass(frozen=True, eq=False)
class Simulation:
    """Simulated drives and their ground truth. A true element's id is its index in ``world.truth.elements``."""

    world: World
    drives: tuple[Drive, ...]
    true_ids: tuple[Ints, ...]
    """For each drive, the true element that each of ``drive.lines`` follows longest, or -1 for a false line."""
    routes: tuple[Route, ...]
    """The true poses, without the pose error of ``drives``."""
    window: Window
    detector: Detector | None
    """``None`` under the ``paper`` preset."""

    @cached_property
    def truth(self) -> Map:
        """The ground truth in the union of all windows. The clipped parts of one element share its id."""
        return self._clip_truth(self.routes)

    @cached_property
    def drive_truths(self) -> tuple[Map, ...]:
        """The ground truth in the union of each drive's windows."""
        return (self.truth,) if len(self.routes) == 1 else tuple(self._clip_truth([route]) for route in self.routes)

    def _clip_truth(self, routes: Sequence[Route]) -> Map:
        poses = np.concatenate([route.site_from_ego for route in routes])
        return replace(get_truth_index(self.world).clip_to_windows(self.window, poses), site=self.drives[0].site)


def simulate(
    world: World | None = None,
    *,
    preset: str = "realistic",
    drives: int = 8,
    seed: int = 0,
    duration_s: float = 20.0,
    detector: Detector | None = None,
    window: Window | None = None,
    rate_hz: float | None = None,
    pose_error_m: float = 0.0,
    progress: Progress = skip_progress,
) -> Simulation:
    """Simulate a fleet of vehicles that share one detector.

    Args:
        world: The ground truth, by default the town generated from ``seed``. Its recorded drives are used first, and
            further drives follow its lanes.
        preset: ``realistic``, or ``paper`` for MapMergeLLM's four corruptions on crops 15 m apart.
        detector: Parameters for ``realistic``. ``Detector()`` is mid-range, and ``None`` samples one from ``seed``.
        window: Overrides the window of the detector or preset.
        rate_hz: Overrides the detector's frame rate, or the preset's crop spacing.
        pose_error_m: Standard deviation on each axis of a slowly drifting pose error, with 0.5° of yaw per metre.
    """
    _validate_arguments(preset, drives, seed, duration_s, pose_error_m)
    detector_rng, route_rng, error_rng = np.random.default_rng([seed, 1]).spawn(3)
    if preset == "paper":
        if detector is not None:
            raise InputError("detector must be None for the paper preset: omit it, or use the realistic preset")
        detector = Detector(corruptions.WINDOW, RECORDED_RATE_HZ, corruptions.CROP_SPACING_M)
    detector = detector or sample_detector(detector_rng)
    detector = replace(detector, window=window or detector.window)
    if rate_hz is not None:
        detector = replace(detector, rate_hz=rate_hz, frame_spacing_m=0.0)
    frame_count = drives * duration_s * detector.rate_hz
    max_frame_count = MAX_FRAMES // max(1, detector.queries // 10)
    if frame_count > max_frame_count:
        raise InputError(
            f"drives * duration_s * rate_hz (--drives, --duration, --rate) must be at most {max_frame_count:,} frames, "
            f"got {frame_count:,.0f}: simulate in several runs"
        )
    world = world or generate_town(seed)
    routes = [_build_route(world, i, duration_s, detector, rng) for i, rng in enumerate(route_rng.spawn(drives))]
    return observe_routes(
        world, routes, detector, error_rng, preset=preset, pose_error_m=pose_error_m, progress=progress
    )


def observe_routes(
    world: World,
    routes: Sequence[Route],
    detector: Detector,
    rng: np.random.Generator,
    *,
    preset: str = "realistic",
    pose_error_m: float = 0.0,
    progress: Progress = skip_progress,
) -> Simulation:
    """Simulate one drive per route, with one frame per pose."""
    truth = get_truth_index(world)
    line_rng, pose_rng = rng.spawn(2)
    iterate_lines = _iterate_corrupted_lines if preset == "paper" else _iterate_detected_lines
    lines_by_route = progress(iterate_lines(truth, routes, detector, line_rng), "Simulating", len(routes))
    drives = []
    true_ids = []
    for index, (lines, line_true_ids) in enumerate(lines_by_route):
        route = routes[index]
        poses = _add_pose_error(route, pose_error_m, pose_rng) if pose_error_m else route.site_from_ego
        # Drives start a day apart, so that no two share a timestamp.
        timestamps_ns = np.rint(route.times_s * 1e9).astype(np.int64) + index * _DAY_NS
        usable = np.flatnonzero(lines.find_usable_lines()[0])
        lines = lines if len(usable) == len(lines) else lines.take(usable)
        drives.append(Drive(_format_drive_name(index), poses, lines, truth.site or "simulated", timestamps_ns))
        true_ids.append(line_true_ids[usable])
    reported_detector = None if preset == "paper" else detector
    return Simulation(world, tuple(drives), tuple(true_ids), tuple(routes), detector.window, reported_detector)


def _validate_arguments(preset: str, drives: int, seed: int, duration_s: float, pose_error_m: float) -> None:
    if preset not in PRESETS:
        raise InputError(f"preset (--preset) must be {' or '.join(PRESETS)}, got {preset!r}")
    if not isinstance(drives, Integral) or not 1 <= drives <= MAX_DRIVES:
        raise InputError(f"drives (--drives) must be an integer from 1 to {MAX_DRIVES:,}, got {drives!r}")
    if not isinstance(seed, Integral) or seed < 0:
        raise InputError(f"seed (--seed) must be a non-negative integer, got {seed!r}")
    if not 0 < duration_s <= MAX_DURATION_S:
        raise InputError(f"duration_s (--duration) must be above 0 and at most {MAX_DURATION_S:,.0f}, got {duration_s}")
    if not 0 <= pose_error_m <= MAX_POSE_ERROR_M:
        raise InputError(f"pose_error_m (--pose-error) must be from 0 to {MAX_POSE_ERROR_M:g}, got {pose_error_m}")


def _build_route(world: World, index: int, duration_s: float, detector: Detector, rng: np.random.Generator) -> Route:
    """Return the recorded route ``index`` if there is one, otherwise a random route, at the detector's frame rate."""
    if index < len(world.recorded_poses):
        recorded_poses = world.recorded_poses[index]
        stop = min(len(recorded_poses), duration_s * RECORDED_RATE_HZ)
        frame_ids = np.unique(np.arange(0, stop, RECORDED_RATE_HZ / detector.rate_hz).astype(np.int64))
        poses = recorded_poses[frame_ids]
        times_s = frame_ids / RECORDED_RATE_HZ
    else:
        poses = drive_route(world, rng, duration_s=duration_s, rate_hz=detector.rate_hz)
        times_s = np.arange(len(poses)) / detector.rate_hz
    if not detector.frame_spacing_m:
        return Route(poses, times_s)
    _, frame_ids = np.unique(compute_arc_lengths_m(poses[:, :2, 3]) // detector.frame_spacing_m, return_index=True)
    return Route(poses[frame_ids], times_s[frame_ids])


def _iterate_detected_lines(
    truth: GroundTruthIndex, routes: Sequence[Route], detector: Detector, rng: np.random.Generator
) -> Iterator[tuple[Lines, Ints]]:
    """Yield each route's lines and their true ids under the ``realistic`` preset."""
    poses = [route.site_from_ego for route in routes]
    elements = truth.clip_elements(compute_route_region(detector.window, poses, _GRAPH_MARGIN_M))
    graph = sample_hypothesis_graph(elements, np.concatenate(poses)[:, :2, 3], detector, rng)
    for route in routes:
        lines, true_ids = detect_lines(graph, route.site_from_ego, route.times_s, detector, rng)
        if detector.reports_attributes:
            lines = add_attributes(lines, true_ids, truth.elements, detector.attribute_error, rng)
        yield lines, true_ids


def _iterate_corrupted_lines(
    truth: GroundTruthIndex, routes: Sequence[Route], detector: Detector, rng: np.random.Generator
) -> Iterator[tuple[Lines, Ints]]:
    """Yield each route's lines and their true ids under the ``paper`` preset."""
    for route in routes:
        crops = [truth.clip_elements(window) for window in compute_footprints(detector.window, route.site_from_ego)]
        yield corruptions.corrupt_crops(crops, route.site_from_ego, rng)


def _add_pose_error(route: Route, error_m: float, rng: np.random.Generator) -> Floats:
    """Return the route's poses with a constant offset and a slow drift in x, y and yaw."""
    noise = Noise.from_rng(rng)
    axes = np.arange(3)[:, None]
    noise_times = compute_arc_lengths_m(route.site_from_ego[:, :2, 3]) / 150 + route.times_s / 120
    errors = 0.8 * noise.sample_real("offset", axes) + 0.6 * noise.sample_real("drift", axes, 0j, noise_times)
    x_m, y_m, yaw_m = error_m * errors
    poses = route.site_from_ego.copy()
    poses[:, :3, :3] = build_planar_poses(0, 0, np.radians(0.5 * yaw_m))[:, :3, :3] @ poses[:, :3, :3]
    poses[:, :2, 3] += np.column_stack((x_m, y_m))
    return poses


def _format_drive_name(index: int) -> str:
    return f"drive-{index:04d}"


def list_drive_names(drive_count: int) -> list[str]:
    """Return the names that ``simulate`` gives its drives."""
    return [_format_drive_name(index) for index in range(min(drive_count, MAX_DRIVES))]


def check_simulation_output(out: Path, drive_names: Collection[str]) -> None:
    """Raise ``InputError`` unless ``write_simulation`` can write these drives to ``out`` and destroy no other data."""
    check_writable(out, is_directory=True)
    expected_stems = set(drive_names)
    for directory in (out / "drives", out / "truth"):
        unrelated_paths = sorted(path for path in directory.glob("*.json*") if path.stem not in expected_stems)
        if unrelated_paths:
            raise InputError(
                f"{unrelated_paths[0]} is not part of this simulation: remove it, or choose another output directory"
            )
    check_named_logs_output(out / "drives", drive_names)
    for name in drive_names:
        check_signature(out / "true-ids" / f"{name}.json", _TRUE_IDS_SIGNATURE, "a list of ids")
        check_map_output(out / "truth" / f"{name}.json", is_merged=False)
    check_map_output(out / "fleet-truth.json", is_merged=False)
    check_signature(out / "settings.json", _SETTINGS_SIGNATURE, "a settings file")


def write_simulation(simulation: Simulation, out: PathLike, *, progress: Progress = skip_progress) -> None:
    """Write one file per drive to ``drives/``, ``truth/`` and ``true-ids/``, and the fleet's ground truth and settings.

    The files of an earlier simulation are replaced.

    Raises:
        InputError: A file that laneweave did not write would be replaced. Or ``drives/`` or ``truth/`` holds a file of
            another drive, which a merge of the directory would read.
    """
    out = Path(out)
    check_simulation_output(out, [drive.name for drive in simulation.drives])
    write_drives(simulation.drives, out / "drives", progress=progress)
    for drive, true_ids, truth in zip(simulation.drives, simulation.true_ids, simulation.drive_truths, strict=True):
        ids_by_frame = np.split(true_ids, np.searchsorted(drive.lines.frame_ids, np.arange(1, len(drive))))
        write_atomically(out / "true-ids" / f"{drive.name}.json", _encode_json([ids.tolist() for ids in ids_by_frame]))
        write_map(truth, out / "truth" / f"{drive.name}.json")
    write_map(simulation.truth, out / "fleet-truth.json")
    settings = _encode_json({"window": simulation.window, "detector": simulation.detector})
    write_atomically(out / "settings.json", msgspec.json.format(settings) + b"\n")


def _encode_json(value: object) -> bytes:
    return msgspec.json.encode(value, enc_hook=lambda numpy_scalar: numpy_scalar.item()) + b"\n"
