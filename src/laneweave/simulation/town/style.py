"""The random parameters of a town: its street design, its mapping conventions and its cross-sections."""

from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class TownStyle:
    """The parameters of one town. A probability applies wherever its feature could occur."""

    block_length_m: float
    irregularity: float
    """0 for a square grid, 1 for winding streets and skew junctions."""
    street_removal_probability: float
    main_street_probability: float
    one_way_probability: float
    lane_width_m: float
    corner_radius_m: float
    kerb_noise_m: float
    median_probability: float
    bike_lane_probability: float
    parking_probability: float
    pocket_probability: float
    slip_lane_probability: float
    roundabout_probability: float
    frontage_spacing_m: float
    """Mean length of kerb between driveways and bays."""
    bay_probability: float
    driveway_depth_m: float
    """How far from the street driveways are mapped."""
    crossing_probability: float
    crossing_width_m: float
    crossing_setback_m: float
    """Distance from the corner's apex. Below 0, adjacent crossings overlap."""
    square_crossing_probability: float
    split_crossing_probability: float
    """Probability that a median splits a crossing in two."""
    merges_crossings: bool
    """Whether crossings that touch are mapped as their union."""
    center_line_probability: float
    """On minor streets. Main streets always have a center line."""
    edge_line_probability: float
    driveway_gap_probability: float
    """Probability that markings are interrupted at a driveway."""
    through_crossing_probability: float
    """Probability that markings continue through a crossing."""
    through_junction_probability: float
    """Probability that markings continue through a T junction."""
    center_line_color: str


def sample_style(rng: np.random.Generator) -> TownStyle:
    """Draw a style from ranges that are wider than those of any one city."""
    return TownStyle(
        block_length_m=rng.uniform(80, 155),
        irregularity=rng.beta(0.7, 1.3),
        street_removal_probability=rng.uniform(0.1, 0.5),
        main_street_probability=rng.uniform(0.3, 0.9),
        one_way_probability=rng.uniform(0, 0.35),
        lane_width_m=rng.uniform(2.9, 3.8),
        corner_radius_m=rng.uniform(2.5, 10),
        kerb_noise_m=0.2 * rng.random() ** 2,
        median_probability=rng.beta(1.3, 0.8),
        bike_lane_probability=rng.beta(0.6, 0.8),
        parking_probability=rng.beta(0.9, 1.1),
        pocket_probability=rng.uniform(0, 0.6),
        slip_lane_probability=rng.beta(0.8, 0.9),
        roundabout_probability=rng.uniform(0, 0.1),
        frontage_spacing_m=np.exp(rng.uniform(np.log(15), np.log(100))),
        bay_probability=rng.uniform(0.1, 0.55),
        driveway_depth_m=rng.uniform(3, 12),
        crossing_probability=rng.beta(1.7, 0.6),
        crossing_width_m=rng.uniform(2.7, 4.6),
        crossing_setback_m=5 * rng.random() ** 2 - 1,
        square_crossing_probability=rng.beta(0.9, 1.3),
        split_crossing_probability=rng.random(),
        merges_crossings=bool(rng.random() < 0.2),
        center_line_probability=rng.beta(1.5, 0.8),
        edge_line_probability=rng.beta(0.5, 1.2),
        driveway_gap_probability=rng.beta(1.3, 0.6),
        through_crossing_probability=rng.beta(0.6, 1.6),
        through_junction_probability=rng.beta(0.4, 1.2),
        center_line_color="yellow" if rng.random() < 0.5 else "white",
    )


@dataclass(frozen=True)
class CrossSection:
    """A street's cross-section. Absent parts have width 0. Pairs are (along the axis, against it)."""

    lane_counts: tuple[int, int]
    lane_width_m: float
    median_width_m: float
    is_median_raised: bool
    bike_lane_width_m: float
    shoulder_widths_m: tuple[float, float]
    """A shoulder is a gutter or a parking lane."""
    is_main: bool
    has_center_line: bool
    has_edge_line: bool

    @property
    def width_m(self) -> float:
        """The width from kerb to kerb."""
        lanes_m = sum(self.lane_counts) * self.lane_width_m
        return lanes_m + self.median_width_m + 2 * self.bike_lane_width_m + sum(self.shoulder_widths_m)

    @property
    def is_one_way(self) -> bool:
        return 0 in self.lane_counts

    @property
    def raised_median_width_m(self) -> float:
        """The width of the median, or 0 if it is only painted."""
        return self.median_width_m if self.is_median_raised else 0.0


def sample_section(style: TownStyle, rng: np.random.Generator, *, is_main: bool, is_one_way: bool) -> CrossSection:
    """Draw the cross-section of a main or a minor street."""
    forward_count = int(rng.choice((1, 2, 3, 4), p=(0.27, 0.52, 0.18, 0.03))) if is_main else 1
    backward_count = forward_count if rng.random() < 0.75 else max(1, forward_count + int(rng.choice((-1, 1))))
    if is_one_way:
        forward_count += int(rng.random() < 0.5)
        backward_count = 0
    feature_factor = 1.0 if is_main else 0.3
    median_width_m = 0.0
    if not is_one_way and rng.random() < style.median_probability * feature_factor:
        median_width_m = float(np.clip(rng.lognormal(0.65, 0.6), 0.6, 10.0))
    has_parking = rng.random() < style.parking_probability
    forward_shoulder_m, backward_shoulder_m = (
        rng.uniform(1.9, 2.8) if has_parking and rng.random() < 0.75 else rng.uniform(0.0, 0.6) for _ in range(2)
    )
    return CrossSection(
        lane_counts=(forward_count, backward_count),
        lane_width_m=style.lane_width_m * rng.uniform(0.93, 1.08 if forward_count > 1 else 1.25),
        median_width_m=median_width_m,
        is_median_raised=bool(rng.random() < 0.88),
        bike_lane_width_m=rng.uniform(1.2, 2.1) if rng.random() < style.bike_lane_probability * feature_factor else 0.0,
        shoulder_widths_m=(forward_shoulder_m, backward_shoulder_m),
        is_main=is_main,
        has_center_line=is_main or bool(rng.random() < style.center_line_probability),
        has_edge_line=bool(rng.random() < style.edge_line_probability),
    )


def sample_next_section(section: CrossSection, style: TownStyle, rng: np.random.Generator) -> CrossSection:
    """Return the cross-section of a street's next block: unchanged, or changed in its lanes, median or edges."""
    other = sample_section(style, rng, is_main=section.is_main, is_one_way=section.is_one_way)
    lane_counts = np.clip(other.lane_counts, np.subtract(section.lane_counts, 1), np.add(section.lane_counts, 1))
    candidates = (
        section,
        replace(section, lane_counts=tuple(lane_counts.tolist())),
        replace(section, median_width_m=other.median_width_m),
        replace(
            section,
            shoulder_widths_m=other.shoulder_widths_m,
            bike_lane_width_m=other.bike_lane_width_m,
            has_center_line=other.has_center_line,
        ),
    )
    return candidates[rng.choice(4, p=(0.55, 0.15, 0.15, 0.15))]
