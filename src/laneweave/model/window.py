"""A detector's perception range."""

import math
import re
from dataclasses import dataclass
from typing import Self

from laneweave.model.lines import MAX_RANGE_M
from laneweave.runtime.errors import InputError


@dataclass(frozen=True)
class Window:
    """A box in the ego frame, optionally intersected with a forward-facing field of view."""

    x_min_m: float
    x_max_m: float
    y_min_m: float
    y_max_m: float
    field_of_view_deg: float = 360.0

    def __post_init__(self) -> None:
        spans = ((self.x_min_m, self.x_max_m), (self.y_min_m, self.y_max_m))
        if not all(-MAX_RANGE_M <= low < high <= MAX_RANGE_M for low, high in spans):
            raise InputError(
                f"a window needs each minimum below its maximum, all within {MAX_RANGE_M:.0f} m, got {self}"
            )
        if not 0 < self.field_of_view_deg <= 360:
            raise InputError(f"field_of_view_deg must be above 0 and at most 360, got {self.field_of_view_deg:g}")

    @property
    def radius_m(self) -> float:
        """The distance from the vehicle to the box's furthest corner."""
        return math.hypot(max(-self.x_min_m, self.x_max_m), max(-self.y_min_m, self.y_max_m))

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read ``60x30`` (centred on the vehicle) or ``XMIN,XMAX,YMIN,YMAX[,FIELD_OF_VIEW_DEG]``."""
        number = r"\s*[-+]?(?:\d+\.?\d*|\.\d+)\s*"
        if size := re.fullmatch(f"({number})[xX]({number})", text):
            length_m, width_m = map(float, size.groups())
            return cls(-length_m / 2, length_m / 2, -width_m / 2, width_m / 2)
        if re.fullmatch(f"{number}(,{number}){{3,4}}", text):
            return cls(*map(float, text.split(",")))
        raise InputError(f"window (--window) must be LENGTHxWIDTH (60x30) or XMIN,XMAX,YMIN,YMAX[,FOV], got {text!r}")


def parse_window(window: Window | str | None) -> Window | None:
    """Parse ``window`` if it is a string, or else return it unchanged."""
    return Window.parse(window) if isinstance(window, str) else window
