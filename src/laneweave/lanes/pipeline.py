"""The stages of the lane builder."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import compress

from laneweave.georeferencing.poses import reproject_drive
from laneweave.lanes.arms import propose_arm_candidates
from laneweave.lanes.assembly import assemble_lanes
from laneweave.lanes.bridging import bridge_gaps
from laneweave.lanes.candidates import (
    propose_marked_candidates,
    propose_unmarked_candidates,
    remove_narrow_parts,
    suppress_overlaps,
)
from laneweave.lanes.centerlines import Centerline, reverse_centerline
from laneweave.lanes.directions import infer_directions
from laneweave.lanes.driven import build_road_candidates, centre_on_trajectories, orient_by_trajectories
from laneweave.lanes.existence import estimate_existence
from laneweave.lanes.mouths import align_mouths, split_at_side_roads
from laneweave.lanes.road_surface import RoadSurface
from laneweave.lanes.roundabouts import clear_rings, find_rings
from laneweave.lanes.semantics import apply_semantics
from laneweave.lanes.sides import fit_sides
from laneweave.lanes.single_track import select_single_tracks
from laneweave.lanes.topology import connect_lanes, remove_orphans
from laneweave.lanes.trajectories import (
    TrajectorySegment,
    collect_arrows,
    collect_detected_centerlines,
    segment_trajectories,
    split_at_lane_changes,
    subsample_vertices,
)
from laneweave.model import Drive, Map, Trajectory
from laneweave.model.arrays import Floats
from laneweave.model.drop_reasons import DropReason
from laneweave.runtime.errors import InputError

MIN_EXISTENCE = 0.5
MIN_DIRECTION_PROBABILITY = 0.67
MIN_CONFIDENCE = 0.55
DRIVEN_CONFIDENCE = 0.97
SINGLE_TRACK_PROBABILITY = 0.76
"""That a single-track street allows a given direction, if just over half of such streets are two-way."""


def add_lanes(map_: Map, drives: Drive | Trajectory | Iterable[Drive | Trajectory], *, guess_links: bool = True) -> Map:
    """Return the map with lanes, which replace any that it had.

    Args:
        map_: Its dividers and boundaries give the lanes' sides, and its arrows and centerlines their directions.
        drives: In the map's frame. Only their poses and times are read, once, so a generator of ``Trajectory`` works.
        guess_links: Infer every plausible way through each junction. If false, only driven links are kept.
    """
    map_.check_length("the map to add lanes to")
    elements = tuple(map_.elements)
    dimensions = max((element.points.shape[1] for element in elements), default=2)
    drives = [drives] if isinstance(drives, Drive | Trajectory) else drives
    segments = segment_trajectories((_to_map_frame(drive, map_) for drive in drives), has_heights=dimensions == 3)
    segments += collect_detected_centerlines(elements)
    surface = RoadSurface(elements, subsample_vertices(segments))

    driven, undriven, segments = _find_candidates(segments, surface)
    existence = estimate_existence(undriven, driven, surface)
    plausible = _apply_probabilities(undriven, existence.tolist(), MIN_EXISTENCE)
    driven = _apply_probabilities(driven, [DRIVEN_CONFIDENCE] * len(driven), 0.0)
    oriented, probabilities, traffic_side = infer_directions(driven, plausible, collect_arrows(elements), surface)
    roads, undirected_count = _select_roads(oriented, probabilities, surface)

    rings = find_rings(surface, subsample_vertices(segments), traffic_side)
    roads = clear_rings(bridge_gaps(roads, surface, is_directed=True), rings)
    roads = fit_sides(align_mouths(split_at_side_roads(roads, surface), surface), surface.lines)
    network = connect_lanes(roads, fit_sides(rings, surface.lines), segments, surface)
    links = [link for link in network.links if guess_links or link.drive_indices or link.source == link.target]
    network = remove_orphans(network._replace(links=links))
    lanes = assemble_lanes(network.candidates, network.links, network.matches, surface, dimensions)

    dropped = Counter(map_.dropped) + Counter(
        {DropReason.HIGH_CURVATURE_LINKS: network.failed_link_count, DropReason.UNDIRECTED_LANES: undirected_count}
    )
    return apply_semantics(replace(map_, lanes=lanes, dropped=dict(dropped)))


def _find_candidates(
    segments: Sequence[TrajectorySegment], surface: RoadSurface
) -> tuple[list[Centerline], list[Centerline], list[TrajectorySegment]]:
    """Return the directed driven candidates, the undirected others, and the parts of ``segments`` that keep a lane."""
    lines = surface.lines
    marked: list[Centerline] = []
    # Lanes that continue through a wide strip show that a divider is missing there, so they are bridged first.
    for proposals in propose_marked_candidates(surface):
        marked = bridge_gaps(marked + suppress_overlaps(proposals, accepted=marked), surface, is_directed=False)
    marked = fit_sides(marked, lines)
    driven, undriven, segments = orient_by_trajectories(marked, split_at_lane_changes(segments, marked, lines))
    driven = centre_on_trajectories(driven + build_road_candidates(driven, segments, surface), segments, lines)
    undriven = suppress_overlaps(undriven, accepted=driven)
    undriven += suppress_overlaps(propose_unmarked_candidates(surface), accepted=driven + undriven)
    arms = propose_arm_candidates(driven + undriven, surface)
    undriven += suppress_overlaps(arms, accepted=driven + undriven)
    return driven, remove_narrow_parts(undriven, surface), segments


def _select_roads(
    oriented: Sequence[Centerline], probabilities: Floats, surface: RoadSurface
) -> tuple[list[Centerline], int]:
    """Return the directed lanes, and the number of candidates that are dropped because their direction is unknown.

    Args:
        oriented: K candidates in their most probable direction.
        probabilities: (K,) that each direction is right.
        surface: A single-track street on it, with no evidence for either direction, gets a lane in each.
    """
    undirected = list(compress(oriented, probabilities < MIN_DIRECTION_PROBABILITY))
    single_tracks = select_single_tracks(undirected, surface)
    one_way, two_way = (
        [road for road in roads if road["confidence"][0] >= MIN_CONFIDENCE]
        for roads in (
            _apply_probabilities(oriented, probabilities.tolist(), MIN_DIRECTION_PROBABILITY),
            _apply_probabilities(single_tracks, [SINGLE_TRACK_PROBABILITY] * len(single_tracks), 0.0),
        )
    )
    return [*one_way, *two_way, *map(reverse_centerline, two_way)], len(oriented) - len(one_way) - len(two_way)


def _apply_probabilities(
    candidates: Sequence[Centerline], probabilities: Sequence[float], min_probability: float
) -> list[Centerline]:
    """Return copies of the candidates that reach ``min_probability``, with their confidence scaled by it."""
    selected = []
    for candidate, probability in zip(candidates, probabilities, strict=True):
        if probability >= min_probability:
            selected.append(candidate.copy())
            selected[-1]["confidence"] *= probability
    return selected


def _to_map_frame(drive: Drive | Trajectory, map_: Map) -> Drive | Trajectory:
    if isinstance(drive, Trajectory):
        return drive
    if None not in (drive.site, map_.site) and drive.site != map_.site:
        raise InputError(f"drive {drive.name!r} has the site {drive.site!r}, expected the map's site {map_.site!r}")
    return reproject_drive(drive, map_.reference)
