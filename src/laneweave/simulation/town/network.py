"""The street network: a warped grid in which streets are removed, shortened, merged at bends and added diagonally."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace

import numpy as np

from laneweave.geometry.complex_plane import Complexes, normalize_vectors
from laneweave.model.arrays import Floats
from laneweave.simulation.town.curves import Axis, Curve, connect_rays
from laneweave.simulation.town.style import CrossSection, TownStyle, sample_next_section, sample_section

Node = tuple[int, int]
"""The column and row of a grid point."""

BRIDGE_LAYER = 1
UNDERPASS_LAYER = 0

_STUB_LENGTH_M = 50.0
_MIN_BLOCK_M = 36.0
_OVERPASS_SPAN_M = 105.0


@dataclass(frozen=True, eq=False)
class Street:
    """An edge of the network, between two junctions or dead ends."""

    start: Node
    end: Node
    curve: Curve
    section: CrossSection
    layer: int | None = None
    """``BRIDGE_LAYER`` or ``UNDERPASS_LAYER`` for the two streets of an overpass."""

    def reverse_direction(self) -> Street:
        """Return the same street, parameterized from its other end."""
        section = replace(
            self.section,
            lane_counts=self.section.lane_counts[::-1],
            shoulder_widths_m=self.section.shoulder_widths_m[::-1],
        )
        return Street(self.end, self.start, self.curve[::-1], section, self.layer)


def generate_streets(style: TownStyle, rng: np.random.Generator, size_m: float, has_overpass: bool) -> list[Street]:
    """Return the streets of a town centered on the origin."""
    x_m, column_sections = _sample_grid_lines(style, rng, size_m, has_overpass)
    y_m, row_sections = _sample_grid_lines(style, rng, size_m, has_overpass)
    grid = _warp_grid(x_m[:, None] + 1j * y_m, style, rng)
    center = (len(x_m) // 2, len(y_m) // 2)
    streets = []
    for j, section in enumerate(row_sections, 1):
        streets += _connect_nodes([(i, j) for i in range(len(x_m))], grid, section, style, rng)
    for i, section in enumerate(column_sections, 1):
        streets += _connect_nodes([(i, j) for j in range(len(y_m))], grid, section, style, rng)
    overpass_streets = []
    if has_overpass:
        arms = [street for street in streets if center in (street.start, street.end)]
        streets = [street for street in streets if street not in arms]
        overpass_streets = [
            replace(_join_streets(arms[0], arms[1], center), layer=BRIDGE_LAYER),
            replace(_join_streets(arms[2], arms[3], center), layer=UNDERPASS_LAYER),
        ]
    streets = _prune_streets(streets, style, rng)
    streets += _sample_diagonals(grid, streets, style, rng, excluded_node=center if has_overpass else None)
    return _contract_degree_two_nodes(streets + overpass_streets, rng)


def _sample_grid_lines(
    style: TownStyle, rng: np.random.Generator, size_m: float, has_overpass: bool
) -> tuple[Floats, list[CrossSection]]:
    """Return the N + 2 coordinates and N cross-sections of parallel streets. Cross streets end on the outer two."""
    sections: list[CrossSection] = []
    gaps_m = [_STUB_LENGTH_M]
    while len(sections) < 2 or sum(gaps_m) + _STUB_LENGTH_M + style.block_length_m / 2 < size_m:
        is_main = rng.random() < style.main_street_probability
        # The first and last street are two-way, so that every one-way street has an exit.
        is_one_way = bool(sections) and rng.random() < style.one_way_probability * (0.4 if is_main else 1.0)
        sections.append(sample_section(style, rng, is_main=is_main, is_one_way=is_one_way))
        if len(sections) > 1:
            min_gap_m = (sections[-1].width_m + sections[-2].width_m) / 2 + _MIN_BLOCK_M
            gaps_m.append(max(min_gap_m, style.block_length_m * rng.uniform(0.55, 1.45)))
    sections[-1] = sample_section(style, rng, is_main=sections[-1].is_main, is_one_way=False)
    gaps_m.append(_STUB_LENGTH_M)
    if has_overpass:
        middle = (len(gaps_m) + 1) // 2
        gaps_m[middle - 1 : middle + 1] = [max(gap_m, _OVERPASS_SPAN_M) for gap_m in gaps_m[middle - 1 : middle + 1]]
    return np.cumsum([0.0, *gaps_m]) - sum(gaps_m) / 2, sections


def _warp_grid(grid: Complexes, style: TownStyle, rng: np.random.Generator) -> Complexes:
    """Apply shear, transverse sine waves, jitter and a rotation. The amplitudes are too small to fold a block."""
    warped = grid + grid.imag * rng.uniform(-0.35, 0.35) * style.irregularity
    for _ in range(3):
        direction = np.exp(2j * np.pi * rng.random())
        wavelength_m = rng.uniform(220, 600)
        phase_rad = 2 * np.pi * ((grid / direction).real / wavelength_m + rng.random())
        warped = warped + 1j * direction * np.sin(phase_rad) * wavelength_m * 0.035 * style.irregularity
    jitter = rng.uniform(-1, 1, grid.shape) + 1j * rng.uniform(-1, 1, grid.shape)
    return (warped + 6.0 * style.irregularity * jitter) * np.exp(2j * np.pi * rng.random())


def _connect_nodes(
    nodes: list[Node], grid: Complexes, section: CrossSection, style: TownStyle, rng: np.random.Generator
) -> list[Street]:
    """Return one street per pair of consecutive nodes, with a cross-section that varies between blocks."""
    points = np.array([grid[node] for node in nodes])
    headings = normalize_vectors(np.gradient(points))
    is_reversed = rng.random() < 0.5
    streets = []
    for k in range(len(nodes) - 1):
        chord = points[k + 1] - points[k]
        t = np.linspace(0.0, 1.0, int(abs(chord)))
        curve = points[k] + chord * t
        if rng.random() < 0.2 + style.irregularity:  # A cubic Hermite curve, tangent to the adjacent blocks.
            start_deviation, end_deviation = (headings[k : k + 2] * abs(chord) - chord) * rng.uniform(0.8, 1.2)
            curve += t * (1 - t) * ((1 - t) * start_deviation - t * end_deviation)
        if rng.random() < 0.5 * style.irregularity:
            sagitta_m = rng.uniform(-1, 1) * min(abs(chord) ** 2 / 1100, 12.0)
            curve += 1j * normalize_vectors(chord) * sagitta_m * np.sin(np.pi * t) ** 2
        section = sample_next_section(section, style, rng)
        street = Street(nodes[k], nodes[k + 1], curve, section)
        streets.append(street.reverse_direction() if is_reversed else street)
    return streets


def _prune_streets(streets: list[Street], style: TownStyle, rng: np.random.Generator) -> list[Street]:
    """Remove random streets, which creates T junctions and bends. Some are shortened to dead ends instead."""
    degrees = Counter(node for street in streets for node in (street.start, street.end))
    stubs = {street for street in streets if min(degrees[street.start], degrees[street.end]) == 1}
    through_degrees = Counter(node for street in streets if street not in stubs for node in (street.start, street.end))
    remaining = []
    for index in rng.permutation(len(streets)):
        street = streets[index]
        nodes = (street.start, street.end)
        is_removable = street in stubs or min(through_degrees[node] for node in nodes) > 2
        removal_probability = style.street_removal_probability * (0.6 if street.section.is_main else 1.4)
        if not is_removable or rng.random() > removal_probability:
            remaining.append(street)
        elif street not in stubs:
            through_degrees.subtract(nodes)
            if len(street.curve) > 75 and not street.section.is_main and rng.random() < 0.4:
                remaining.append(replace(street, end=(-1, int(index)), curve=street.curve[: len(street.curve) - 38]))
    return remaining


def _sample_diagonals(
    grid: Complexes, streets: list[Street], style: TownStyle, rng: np.random.Generator, excluded_node: Node | None
) -> list[Street]:
    """Return diagonal streets across some large blocks, which create forks and five-way junctions."""
    available_nodes = {node for street in streets for node in (street.start, street.end)} - {excluded_node}
    diagonals = []
    for i in range(1, grid.shape[0] - 2):
        for j in range(1, grid.shape[1] - 2):
            block = [(i, j), (i + 1, j), (i + 1, j + 1), (i, j + 1)]
            corners = [(column, row) for column, row in np.roll(block, rng.integers(4), axis=0).tolist()]
            a, b, c, d = (grid[corner] for corner in corners)
            min_angle_rad = np.abs(np.angle(np.array([b - a, d - a, c - b, c - d]) / (c - a))).min()
            is_feasible = abs(c - a) > 100 and min_angle_rad > 0.55 and available_nodes.issuperset(corners)
            if is_feasible and rng.random() < 0.3 * style.irregularity:
                start, end = corners[::2]
                section = sample_section(style, rng, is_main=False, is_one_way=rng.random() < 0.5)
                diagonals.append(Street(start, end, np.linspace(a, c, int(abs(c - a)), dtype=complex), section))
                available_nodes -= {start, end}
    return diagonals


def _contract_degree_two_nodes(streets: list[Street], rng: np.random.Generator) -> list[Street]:
    """Merge most pairs of streets that meet without a third. The others remain as corners and changes of width."""
    streets_by_node: dict[Node, list[Street]] = defaultdict(list)
    for street in streets:
        streets_by_node[street.start].append(street)
        streets_by_node[street.end].append(street)
    remaining = dict.fromkeys(streets)  # An ordered set.
    for node, pair in streets_by_node.items():
        if len(pair) != 2 or rng.random() < 0.2 or any(street.layer is not None for street in pair):
            continue
        # The narrower cross-section always fits where the wider one did.
        narrow, wide = sorted(pair, key=lambda street: street.section.width_m)
        merged = _join_streets(narrow, wide, node, rng.uniform(14, 45))
        if merged.start == merged.end or narrow.section.is_one_way or wide.section.is_one_way:
            continue
        del remaining[narrow], remaining[wide]
        remaining[merged] = None
        for end in (merged.start, merged.end):
            streets_by_node[end][:] = [merged if other in pair else other for other in streets_by_node[end]]
    return list(remaining)


def _join_streets(first: Street, second: Street, node: Node, fillet_m: float = 20.0) -> Street:
    """Concatenate two streets that meet at ``node`` and round the corner. The result has ``first``'s cross-section."""
    first = first if first.end == node else first.reverse_direction()
    second = second if second.start == node else second.reverse_direction()
    incoming = Axis(first.curve)
    outgoing = Axis(second.curve)
    trim = int(min(max(fillet_m, 1.2 * first.section.width_m), 0.55 * incoming.length_m, 0.55 * outgoing.length_m))
    fillet_start = incoming.get_ray(incoming.stations_m[-trim])
    fillet = connect_rays(fillet_start, outgoing.get_ray(outgoing.stations_m[trim]), point_count=2 * trim)
    curve = np.concatenate((incoming.curve[:-trim], fillet, outgoing.curve[trim + 1 :]))
    return Street(first.start, second.end, curve, first.section)
