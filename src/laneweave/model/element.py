"""One polyline with a category."""

from dataclasses import dataclass, field

from laneweave.model.arrays import Floats, freeze_floats
from laneweave.model.attributes import Attributes as Attributes, normalize_attributes
from laneweave.model.categories import Role, classify_category, is_directed_category, normalize_category
from laneweave.runtime.errors import InputError


@dataclass(frozen=True, eq=False)
class Element:
    """A line of (N, 2) or (N, 3) points in metres. A ring repeats its first point, and a point element has N = 1.

    The points of a detection are in the ego frame. Lines that cannot be merged, such as one with NaN, are accepted
    here; ``Drive`` drops and counts them.
    """

    category: str
    points: Floats
    score: float = 1.0
    attributes: Attributes = field(default_factory=dict)

    def __post_init__(self) -> None:
        points = freeze_floats(self.points, "points")
        if points.size == 0:
            points = points.reshape(0, 2)
        if points.ndim != 2 or points.shape[1] not in (2, 3):
            raise InputError(f"points must have the shape (N, 2) or (N, 3), got {points.shape}")
        object.__setattr__(self, "category", normalize_category(self.category))
        object.__setattr__(self, "points", points)
        object.__setattr__(self, "score", float(self.score))
        if self.attributes:
            object.__setattr__(self, "attributes", normalize_attributes(self.attributes))

    @property
    def is_point(self) -> bool:
        """Whether the element is a single point, such as a sign. No divider, boundary or crossing is one."""
        return len(self.points) == 1

    @property
    def is_directed(self) -> bool:
        """Whether the points are in the direction of travel, as those of an arrow or a centerline are."""
        if len(self.points) < 2 or not is_directed_category(self.category):
            return False
        is_outline = self.role is Role.ARROW and bool((self.points[0] == self.points[-1]).all())
        return not is_outline

    @property
    def role(self) -> Role | None:
        """The meaning of the category for traffic, if it has one."""
        return classify_category(self.category)
