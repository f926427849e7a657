"""The input of the llm engine: a site's confident detections and their frames, relative to its first pose."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import shapely

from laneweave.association.drive_subset import DriveSubset, GridOrigin
from laneweave.association.sampling import collect_categories
from laneweave.association.visibility import MIN_CONFIDENCE, build_frame_views
from laneweave.engines.llm.competence import DetectorLimits
from laneweave.geometry.jit import Records
from laneweave.model.arrays import Bools, Floats, Ints, concatenate_records
from laneweave.model.element import Attributes


@dataclass(frozen=True, eq=False)
class SiteDetections:
    """F frames sorted by drive and time, and L lines sorted by frame and descending score.

    Coordinates are in the local frame: the site frame translated to ``origin_m``.
    """

    origin_m: Floats
    """(2,): the first ego position, in the site frame (equation 15)."""
    yaw_rad: float
    """The first ego heading."""
    frames: Records
    """(F,) records from ``build_frame_views``."""
    limits: DetectorLimits
    """Of each frame."""
    lines: np.ndarray
    """(L,) 3D Shapely line strings. z is NaN in drives without heights."""
    frame_ids: Ints
    category_ids: Ints
    categories: tuple[str, ...]
    """Names by category id: ``KNOWN_CATEGORIES``, then any others."""
    scores: Floats
    source_ids: Ints
    """Each line's index among all lines of the input drives, concatenated in input order."""
    attributes: Mapping[int, Attributes]
    """By source id."""

    @classmethod
    def from_subsets(cls, subsets: Sequence[DriveSubset], grid_origin: GridOrigin | None = None) -> Self:
        """Collect the lines with at least ``MIN_CONFIDENCE``. The origin defaults to that of the first subset."""
        grid_origin = grid_origin or GridOrigin.from_subset(subsets[0])
        origin_m = np.array(grid_origin.start_m)
        categories = collect_categories(subsets)
        frames = []
        limits = []
        line_columns = []
        attributes: dict[int, Attributes] = {}
        frame_count = line_count = 0
        for drive_index, subset in enumerate(subsets):
            drive = subset.drive
            statistics = subset.statistics
            time_order = subset.argsort_by_time()
            views = build_frame_views(
                drive, drive_index, statistics.window, origin_m, statistics.has_heights, has_known_window=False
            )
            views["weight"] = 1.0
            frames.append(views[time_order])
            limits.append([column[time_order] for column in _measure_limits(subset, categories)])
            frame_ids = np.argsort(time_order)[drive.lines.frame_ids] + frame_count
            category_ids = np.array([categories.index(name) for name in drive.lines.categories], np.int64)
            lines = _build_line_strings(subset, origin_m)
            line_columns.append((lines, frame_ids, category_ids[drive.lines.category_ids], subset.confidences))
            attributes |= {index + line_count: values for index, values in drive.lines.attributes.items()}
            frame_count += len(drive)
            line_count += len(drive.lines)
        lines, frame_ids, category_ids, scores = map(np.concatenate, zip(*line_columns, strict=True))
        detections = cls(
            origin_m=origin_m,
            yaw_rad=grid_origin.start_yaw_rad,
            frames=concatenate_records(frames),
            limits=DetectorLimits(*map(np.concatenate, zip(*limits, strict=True))),
            lines=lines,
            frame_ids=frame_ids,
            category_ids=category_ids,
            categories=categories,
            scores=scores,
            source_ids=np.arange(line_count),
            attributes=attributes,
        )
        # The bounding box breaks ties, so that the result does not depend on the order of lines within a frame.
        order = np.lexsort((*shapely.bounds(lines).reshape(-1, 4).T, category_ids, -scores, frame_ids))
        return detections.select_lines(order[scores[order] >= MIN_CONFIDENCE])

    @cached_property
    def has_heights(self) -> bool:
        """Whether any drive has heights."""
        return bool(np.isfinite(self.frames["z"]).any())

    def select_lines(self, selection: Ints | Bools) -> Self:
        """Return a copy with all frames, and the lines at the indices or mask ``selection``."""
        return replace(
            self,
            lines=self.lines[selection],
            frame_ids=self.frame_ids[selection],
            category_ids=self.category_ids[selection],
            scores=self.scores[selection],
            source_ids=self.source_ids[selection],
        )


def _measure_limits(subset: DriveSubset, categories: Sequence[str]) -> DetectorLimits:
    bounds_m = np.zeros((len(subset.drive), 4))
    bounds_m[subset.drive.lines.frame_ids[subset.confidences >= MIN_CONFIDENCE]] = subset.detection_range.bounds_m
    reports_category = np.isin(categories, subset.detection_range.categories)
    return DetectorLimits(bounds_m, np.tile(reports_category, (len(bounds_m), 1)))


def _build_line_strings(subset: DriveSubset, origin_m: Floats) -> np.ndarray:
    lines = subset.drive.lines
    origin_z_m = 0.0 if subset.statistics.has_heights else math.nan
    points_m = (subset.drive.site_points_m() - (*origin_m, origin_z_m)).round(4)
    line_indices = np.repeat(np.arange(len(lines)), np.diff(lines.offsets))
    with np.errstate(invalid="ignore"):
        return np.asarray(shapely.linestrings(points_m, indices=line_indices), object)
