"""Merged and ground truth maps, with the metadata that a merge attaches."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np

from laneweave.model.arrays import Floats
from laneweave.model.attributes import Attributes
from laneweave.model.element import Element
from laneweave.model.findings import DriveFinding
from laneweave.model.lane import Lane, MapLane
from laneweave.model.reference import KNOWN_SITES, Reference
from laneweave.model.spans import AttributeSpan, build_spans, check_span_order, transfer_spans
from laneweave.runtime.errors import InputError

MAX_SAMPLED_KM = 10_000

ChangeKind = Literal["added", "removed", "moved", "relabeled"]
"""A line is relabeled if only an attribute changed, such as its mark."""


@dataclass(frozen=True, eq=False)
class MapElement(Element):
    """An element in the site frame. Ground truth maps leave the evidence fields at ``None``."""

    id: int | str | None = None
    frames: int | None = None
    """The number of frames that detected the element."""
    drives: int | None = None
    uncertainty_m: float | None = None
    """The standard error of the lateral position."""
    spans: Sequence[AttributeSpan] = ()
    """Where attributes vary along the line, the values that override ``attributes``, in order. Otherwise empty."""
    heading_rad: float | None = None
    """For a point element, the direction of travel of the traffic that detected it, anticlockwise from the x axis."""

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "spans", tuple(self.spans))
        check_span_order(self.spans)

    @property
    def length_m(self) -> float:
        """The length in the xy plane."""
        return float(np.hypot(*np.diff(self.points[:, :2], axis=0).T).sum())

    def get_attributes_at(self, arc_length_m: float) -> Attributes:
        """Return the attributes that hold ``arc_length_m`` from the first point."""
        spans = self.resolve_spans()
        return next((span for span in spans if arc_length_m < span.end_m), spans[-1] if spans else self).attributes

    def resolve_spans(self) -> tuple[AttributeSpan, ...]:
        """Return spans that cover the whole line, each with all of its attributes. A point has none."""
        starts_m = [0.0]
        values = [self.attributes]
        for span in self.spans:
            starts_m += [span.start_m, span.end_m]
            values += [{**self.attributes, **span.attributes}, self.attributes]
        return build_spans(starts_m, values, self.length_m)

    def replace_spans(self, spans: Sequence[AttributeSpan]) -> Self:
        """Return a copy with ``spans``, which cover the line. ``attributes`` takes each name's longest value."""
        lengths_m: dict[str, dict[Any, float]] = {}
        for span in spans:
            for name, value in span.attributes.items():
                length_by_value = lengths_m.setdefault(name, {})
                length_by_value[value] = length_by_value.get(value, 0.0) + span.end_m - span.start_m
        attributes = {name: max(by_value, key=by_value.__getitem__) for name, by_value in lengths_m.items()}
        overrides = [
            {name: value for name, value in span.attributes.items() if len(lengths_m[name]) > 1} for span in spans
        ]
        varying = build_spans([span.start_m for span in spans], overrides, self.length_m)
        return replace(self, attributes={**self.attributes, **attributes}, spans=varying if any(overrides) else ())

    def replace_points(self, points: Floats) -> Self:
        """Return a copy with clipped, reversed or edited ``points``, in which each span stays at its position."""
        element = replace(self, points=points, spans=())
        if not (self.spans and (spans := self.resolve_spans())):
            return element
        return element.replace_spans(transfer_spans(spans, self.points, element.points))


class LazyElements(Sequence[MapElement]):
    """An immutable sequence that builds each element on access. ``Map`` does not copy it."""

    @abstractmethod
    def build_element(self, index: int) -> MapElement:
        """Build the element at the non-negative ``index``."""

    def __getitem__(self, index: Any) -> Any:
        indices = range(len(self))[index]
        return tuple(map(self.build_element, indices)) if isinstance(indices, range) else self.build_element(indices)


@dataclass(frozen=True)
class Alignment:
    """The pose correction of one drive. It is zero if the poses were not changed.

    Attributes:
        x_m, y_m, yaw_rad: The mean correction that was added to the poses.
        largest_m: The largest displacement of any pose.
        fit: The fraction of the drive's lines that match other drives' where they overlap, or ``None`` if the overlap
            is small.
        misfit: Whether ``fit`` is too low. The drive is then left out where other drives cover its ground.
        z_m: The mean altitude correction.
        misfit_fraction: The fraction of the drive that is not aligned.
        fault: The evidence, likely cause and remedy if the other drives show that this one is mirrored or displaced.
            It is then a misfit that is left out everywhere.
    """

    drive: str
    site: str
    x_m: float
    y_m: float
    yaw_rad: float
    largest_m: float
    fit: float | None
    misfit: bool
    z_m: float = 0.0
    misfit_fraction: float = 0.0
    fault: str | None = None


@dataclass(frozen=True, eq=False)
class Revision:
    """A road change: all traversals from ``since_ns`` on contradict the earlier ones."""

    category: str
    since_ns: int
    positions_m: Floats
    """(N, 2) unordered points in the site frame, about 2 m apart along the old line, the new line or both."""
    kind: ChangeKind | None = None
    """``None`` if it was read from a file that does not record it."""
    doubt: str | None = None
    """Why the change is only suspected, or ``None`` if it is confirmed and the map follows it."""


@dataclass(frozen=True, eq=False)
class History:
    """The first and last calendar time of a map's frames, and the road changes in between."""

    first_ns: int
    last_ns: int
    revisions: Sequence[Revision] = ()
    """The confirmed changes, which the map follows."""
    suspected_changes: Sequence[Revision] = ()
    """The contradictions that are not yet certain, each with its ``doubt``. The map does not follow them."""

    def is_continuation_of(self, earlier: History) -> bool:
        """Whether this period contains the end of ``earlier``, so that ``revisions`` covers every change since then."""
        return self.first_ns <= earlier.last_ns < self.last_ns


@dataclass(frozen=True)
class SourceDocument:
    """The file of another tool that a map was read from, so that a writer can preserve what the model omits."""

    format_name: str
    """Such as ``lanelet2``."""
    name: str
    content: bytes = field(repr=False)


@dataclass(frozen=True, eq=False)
class Map:
    """Elements and lanes in one site frame."""

    elements: Sequence[MapElement]
    site: str | None = None
    region_wkt: str | None = None
    """For a ground truth map, the region in which it is complete."""
    dropped: Mapping[str, int] = field(default_factory=dict)
    """Counts of the input that the merge or the reader dropped, by reason. Map files do not store it."""
    lanes: Sequence[MapLane] = ()
    reference: Reference | None = None
    """The georeference of the site frame. For the sites of nuScenes and Argoverse 2 it is looked up by name."""
    history: History | None = field(default=None, kw_only=True)
    """Set for a map from several drives with calendar times."""
    alignments: Sequence[Alignment] = field(default=(), kw_only=True)
    """The pose correction of each drive. Map files do not store it."""
    findings: Sequence[DriveFinding] = field(default=(), kw_only=True)
    """The drives that were refused, or whose time offset was corrected. Map files do not store it."""
    timestamp_faults: Mapping[str, int] = field(default_factory=dict, kw_only=True)
    """Counts of the drives that change detection could not use, by reason. Map files do not store it."""
    source: SourceDocument | None = field(default=None, kw_only=True)
    """Map files do not store it."""
    export_id: str | None = field(default=None, kw_only=True)
    """Identifies the export of a store that the map comes from, which its edits are relative to."""

    def __post_init__(self) -> None:
        if not isinstance(self.elements, LazyElements):
            object.__setattr__(self, "elements", tuple(self.elements))
        object.__setattr__(self, "lanes", tuple(self.lanes))
        object.__setattr__(self, "reference", self.reference or KNOWN_SITES.get(self.site or ""))
        for index, lane in enumerate(self.lanes):
            adjacent_indices = (lane.left.beyond, lane.right.beyond, lane.left.opposite, lane.right.opposite)
            for linked_index in (*lane.successors, *adjacent_indices):
                if linked_index is not None and not 0 <= linked_index < len(self.lanes):
                    raise InputError(
                        f"lane {index} is linked to lane {linked_index}, but the lanes are 0 to {len(self.lanes) - 1}"
                    )

    @property
    def length_m(self) -> float:
        """The total length of all elements."""
        return sum(element.length_m for element in self.elements)

    def check_length(self, name: str) -> None:
        """Raise ``InputError``, with ``name`` for the map, if its lines are too long to be sampled densely."""
        length_km = self.length_m / 1000
        if length_km > MAX_SAMPLED_KM:
            raise InputError(f"{name} has {length_km:,.0f} km of lines, and the limit is {MAX_SAMPLED_KM:,}: split it")

    def _repr_html_(self) -> str:
        """Show the map's page in a notebook."""
        from laneweave.visualization.html import render_notebook_html

        return render_notebook_html(self)


@dataclass(frozen=True, eq=False)
class World:
    """A ground truth map with its lane graph, as input for the simulator: a generated town, or a map from a file."""

    truth: Map
    lanes: Sequence[Lane] = ()
    recorded_poses: Sequence[Floats] = ()
    """One (F, 4, 4) array of ``site_from_ego`` at 10 Hz for each recorded drive that came with the map."""
