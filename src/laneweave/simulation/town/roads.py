"""The two sides of each street, and the mutable state that all generation stages share. Traffic keeps right."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import shapely

from laneweave.model.arrays import Floats
from laneweave.simulation.town.curves import Axis, Curve, Ray, build_polygon, compute_smoothstep
from laneweave.simulation.town.network import BRIDGE_LAYER, Street
from laneweave.simulation.town.style import TownStyle

Span = tuple[float, float]
"""A start and an end station."""


@dataclass(frozen=True)
class TurnPocket:
    """A turn lane that opens before a junction."""

    start_m: float
    taper_m: float
    offset_sign: int
    """-1 in the median, +1 at the kerb."""


class RoadSide:
    """One side of a street, starting at the junction that its traffic leaves. On a one-way street, one has no lanes.

    Stations increase with the traffic, and offsets are to its right. A side stores where things start; they end where
    those of ``opposite`` start.
    """

    opposite: RoadSide

    def __init__(self, street: Street) -> None:
        section = street.section
        self.node = street.start
        self.section = section
        self.in_overpass = street.layer is not None
        """Whether the street is a bridge or passes under one."""
        self.is_bridge = street.layer == BRIDGE_LAYER
        self.axis = Axis(street.curve)
        self.length_m = self.axis.length_m
        self.lane_count, opposite_lane_count = section.lane_counts
        surplus_width_m = (opposite_lane_count - self.lane_count) * section.lane_width_m
        self.inner_offset_m = section.median_width_m / 2 + surplus_width_m / 2
        self.outer_offset_m = self.inner_offset_m + self.lane_count * section.lane_width_m
        self.bike_lane_width_m = section.bike_lane_width_m if self.lane_count else 0.0
        self.shoulder_width_m = section.shoulder_widths_m[0]
        kerb_offset_m = self.outer_offset_m + self.bike_lane_width_m + self.shoulder_width_m
        self.kerb_offsets_m = np.full_like(self.axis.stations_m, kerb_offset_m)
        self.median_offsets_m = np.full_like(self.axis.stations_m, self.inner_offset_m)
        self.surface_start_m = 0.0
        """Where the junction's surface ends and the street's starts."""
        self.marking_start_m = 0.0
        """Where a marking at offset 0 starts."""
        self.marking_skew = 0.0
        """The increase in a marking's start station per metre of offset, to follow a skew crossing."""
        self.median_start_m = 0.0
        self.frontage_start_m = 0.0
        """The first station at which driveways and bays are allowed."""
        self.pocket: TurnPocket | None = None
        self.is_dead_end = False
        self.has_through_markings = False
        """Whether its markings continue through the junction."""
        self.reserved_spans: list[Span] = []
        """Where driveways and bays are not allowed."""
        self.marking_gaps: list[Span] = []
        self.center_gaps: list[Span] = []
        """Gaps in the center line or the median."""

    @property
    def surface_span(self) -> Span:
        """The span between the surfaces of the two junctions."""
        return self.surface_start_m, self.length_m - self.opposite.surface_start_m

    def get_lane_offset_m(self, lane: float) -> float:
        """Return the offset of a lane's centerline. Lane 0 is the innermost."""
        return self.inner_offset_m + (lane + 0.5) * self.section.lane_width_m

    def get_kerb_points(self, station_m: Any, extra_offset_m: Any = 0.0) -> Any:
        """Return points of the right kerb, for a scalar or an array of stations."""
        return self._get_profile_points(self.kerb_offsets_m, station_m, extra_offset_m)

    def get_left_kerb_points(self, station_m: Any) -> Any:
        """Return points of the opposite kerb, at this side's stations."""
        return self.opposite.get_kerb_points(self.length_m - station_m)

    def get_median_edges(self, stations_m: Floats) -> tuple[Curve, Curve]:
        """Return the right and the left edge of the median, at this side's stations."""
        return (
            self._get_profile_points(self.median_offsets_m, stations_m),
            self.opposite._get_profile_points(self.opposite.median_offsets_m, self.length_m - stations_m),
        )

    def _get_profile_points(self, offsets_m: Floats, station_m: Any, extra_offset_m: Any = 0.0) -> Any:
        return self.axis.get_points(station_m, np.interp(station_m, self.axis.stations_m, offsets_m) + extra_offset_m)

    def get_kerb_ray(self, station_m: float) -> Ray:
        """Return a point of the right kerb, heading with the traffic."""
        return self.axis.get_ray(station_m, float(np.interp(station_m, self.axis.stations_m, self.kerb_offsets_m)))

    def get_left_kerb_ray(self, station_m: float) -> Ray:
        """Return a point of the opposite kerb, heading towards this side's junction."""
        return self.opposite.get_kerb_ray(self.length_m - station_m)

    def mirror_span(self, span: Span) -> Span:
        """Convert a span between this side's stations and the opposite side's."""
        return self.length_m - span[1], self.length_m - span[0]

    def get_marking_span(self, offset_m: float) -> Span:
        """Return where a marking at ``offset_m`` starts and ends."""
        end_m = self.length_m - self.opposite.marking_start_m + self.opposite.marking_skew * offset_m
        return self.marking_start_m + self.marking_skew * offset_m, end_m

    def build_surface(self, span: Span | None = None) -> shapely.Geometry:
        """Return the polygon from kerb to kerb over ``span``, by default ``surface_span``."""
        stations_m = self.axis.get_stations_m(*(span or self.surface_span))
        return build_polygon(self.get_kerb_points(stations_m), self.get_left_kerb_points(stations_m[::-1]))


@dataclass(frozen=True, eq=False)
class Marking:
    """A painted line, which becomes a divider."""

    curve: Curve
    mark: str
    color: str
    on_bridge: bool = False


@dataclass(frozen=True, eq=False)
class Bypass:
    """A slip lane or a service road, from the outer lane of ``source`` to that of ``target``, which may be the same."""

    source: RoadSide
    fork_m: float
    target: RoadSide
    merge_m: float
    curve: Curve


@dataclass
class TownState:
    """The geometry generated so far, with the town's style and random generator."""

    style: TownStyle
    rng: np.random.Generator
    surfaces: list[shapely.Geometry] = field(default_factory=list)
    islands: list[shapely.Geometry] = field(default_factory=list)
    bridge_islands: list[shapely.Geometry] = field(default_factory=list)
    markings: list[Marking] = field(default_factory=list)
    crossings: list[shapely.Geometry] = field(default_factory=list)
    bypasses: list[Bypass] = field(default_factory=list)

    def sample_bool(self, probability: float) -> bool:
        return self.rng.random() < probability

    def sample_uniform(self, low: float, high: float) -> float:
        """Draw a uniform number. Unlike ``rng.uniform``, it accepts ``high < low``."""
        return low + (high - low) * self.rng.random()


def build_road_sides(street: Street, town: TownState) -> RoadSide:
    """Build both sides of a street, and return the one that runs along its curve."""
    forward = RoadSide(street)
    backward = RoadSide(street.reverse_direction())
    forward.opposite = backward
    backward.opposite = forward
    for side in (forward, backward):
        _perturb_kerb(side, town)
        if side.lane_count and not side.in_overpass and side.length_m > 70 and side.section.is_main:
            _add_turn_pocket(side, town)
    return forward


def _perturb_kerb(side: RoadSide, town: TownState) -> None:
    """Add construction and survey noise, a change of width, and build-outs at the ends of a parking lane."""
    stations_m = side.axis.stations_m
    breakpoints_m = np.cumsum(town.rng.uniform(2, 18, 2 + int(side.length_m / 8)))
    noise_m = town.rng.normal(0, town.style.kerb_noise_m, len(breakpoints_m))
    side.kerb_offsets_m += np.interp(stations_m, breakpoints_m, noise_m)
    if side.in_overpass:
        return
    if town.sample_bool(0.25):
        start_m = town.sample_uniform(0, side.length_m - 20)
        widening = compute_smoothstep(stations_m, start_m, town.sample_uniform(10, 50))
        side.kerb_offsets_m += town.sample_uniform(0.3, 2.0) * (widening if town.sample_bool(0.5) else 1 - widening)
    if side.shoulder_width_m > 1.5 and side.length_m > 65 and town.sample_bool(0.45):
        taper_m = town.sample_uniform(1.0, 6.0)
        parking_profile = compute_smoothstep(stations_m, town.sample_uniform(16, 28), taper_m)
        parking_profile *= compute_smoothstep(side.length_m - stations_m, town.sample_uniform(16, 28), taper_m)
        side.kerb_offsets_m -= (side.shoulder_width_m - 0.2) * (1 - parking_profile)


def _add_turn_pocket(side: RoadSide, town: TownState) -> None:
    """Randomly add a turn lane: in the median if that is wide enough, otherwise at the kerb."""
    lane_width_m = side.section.lane_width_m
    start_m = side.length_m - town.sample_uniform(42, min(75, max(0.5 * side.length_m, 42)))
    taper_m = town.sample_uniform(8, 18)
    widths_m = lane_width_m * compute_smoothstep(side.axis.stations_m, start_m, taper_m)
    fits_in_median = side.section.median_width_m > lane_width_m + 0.4 and start_m + taper_m / 2 > side.length_m / 2
    if fits_in_median and town.sample_bool(0.8):
        side.pocket = TurnPocket(start_m, taper_m, -1)
        side.median_offsets_m -= widths_m
    elif side.shoulder_width_m < 1.5 and not side.bike_lane_width_m and town.sample_bool(town.style.pocket_probability):
        side.pocket = TurnPocket(start_m, taper_m, 1)
        side.kerb_offsets_m += widths_m
