"""Metrics by category, formatted as a table or as JSON."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from laneweave.runtime.errors import InputError


def define_column(heading: str) -> Any:
    """Return a dataclass field for a ``Row``, with its table heading."""
    return field(metadata={"heading": heading})


@dataclass(frozen=True)
class Row:
    """The numbers of predicted and true lines of one category. Subclasses add metrics in percent."""

    predicted: int = define_column("lines")
    truth: int = define_column("true lines")


@dataclass(frozen=True)
class LaneScores:
    """The metrics of the lane graph in percent, pooled over all maps."""

    geometry_precision: float
    geometry_recall: float
    geometry_f1: float
    route_precision: float
    route_recall: float
    route_f1: float
    turn_precision: float
    turn_recall: float
    turn_f1: float
    wrong_way: float

    def __str__(self) -> str:
        table = [["lanes", "P", "R", "F1"]]
        for name in ("geometry", "route", "turn"):
            table.append(
                [name, *(f"{getattr(self, f'{name}_{suffix}'):.1f}" for suffix in ("precision", "recall", "f1"))]
            )
        return f"{_format_table(table)}\nwrong way: {self.wrong_way:.1f} % of the lane length"


@dataclass(frozen=True)
class Report[RowT: Row]:
    """One row per category of the ground truth. ``report["divider"]`` is a row, and ``str(report)`` is the table."""

    categories: Mapping[str, RowT]
    notes: tuple[str, ...] = ()
    """Messages about input that was missing or not scored."""
    lanes: LaneScores | None = None
    """Set if a map and its ground truth both have lanes."""

    def __getitem__(self, category: str) -> RowT:
        return self.categories[category]

    @property
    def overall(self) -> RowT:
        """A row with the sum of each count and the unweighted mean of each metric over the categories."""
        rows = list(self.categories.values())
        if not rows:
            raise InputError("the truth has only lanes, so there is no overall row: read report.lanes")
        totals = {column.name: sum(getattr(row, column.name) for row in rows) for column in fields(rows[0])}
        values = {name: total if isinstance(total, int) else total / len(rows) for name, total in totals.items()}
        return type(rows[0])(**values)

    def to_json(self) -> str:
        """Return the rows, the overall row, any lane metrics and the notes, without rounding."""
        categories = {name: asdict(row) for name, row in self.categories.items()}
        overall = asdict(self.overall) if categories else None
        lanes = {"lanes": asdict(self.lanes)} if self.lanes else {}
        return json.dumps({"categories": categories, "overall": overall, **lanes, "notes": self.notes}, indent=2)

    def __str__(self) -> str:
        tables = [self._format_categories()] if self.categories else []
        return "\n\n".join([*tables, str(self.lanes)] if self.lanes else tables)

    def _format_categories(self) -> str:
        table = [["", *(column.metadata["heading"] for column in fields(self.overall))]]
        for name, row in [*self.categories.items(), ("overall", self.overall)]:
            cells = [f"{value:,}" if isinstance(value, int) else f"{value:.1f}" for value in asdict(row).values()]
            table.append([name if name.isprintable() else repr(name), *cells])
        return _format_table(table)


def _format_table(table: list[list[str]]) -> str:
    name_width, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    return "\n".join(
        "  ".join([name.ljust(name_width), *map(str.rjust, cells, widths, strict=True)]) for name, *cells in table
    )
