"""Architecture settings of a camera model."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from laneweave.model import Window
from laneweave.model.cameras import SCENE_CLASSES
from laneweave.model.categories import BOUNDARY, CROSSING, DIVIDER

OUTPUT_CATEGORIES = (DIVIDER, CROSSING, BOUNDARY)
"""Indexed by the model's category ids. Checkpoints depend on this order, which is not that of ``KNOWN_CATEGORIES``."""
MIN_HEIGHT_M = -10.0
MAX_HEIGHT_M = 10.0
"""Limits of the ego-frame z range that is pooled into the BEV and that contains the 3D output points."""
SURFACE_OVERSAMPLING = 3
"""Cells of a surface map per BEV cell, along each axis."""

Count = Annotated[int, Meta(ge=1, le=64)]
Width = Annotated[int, Meta(ge=8, le=1024, multiple_of=8)]
Pixels = Annotated[int, Meta(ge=32, le=2048, multiple_of=32)]
Metres = Annotated[float, Meta(ge=0.1, le=200)]


class CameraSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Everything needed to build a model, stored in its checkpoint. Defaults are the paper's; widths are channels."""

    encoder: Literal["images", "surfaces"] = "images"
    """``images`` lifts learned image features. ``surfaces`` lifts the surface segmenter's classes, and adds marks."""
    context_m: Annotated[float, Meta(ge=0, le=60)] = 0.0
    """For ``surfaces``: a frame's map accumulates those of its own log within this distance along the path."""
    backbone: str | None = "microsoft/resnet-50"
    """Hugging Face name or directory of a ResNet, or ``None`` for the small convolutional backbone."""
    image_width_px: Pixels = 800
    image_height_px: Pixels = 480
    ground_rows: bool = False
    """Resample the image rows to cover the ground from 4 m outward, and add a ground-plane prior to the depths."""
    semantics: str = "own"
    """``own`` for the model's class head, ``labels`` for label images, or a segmenter's name or directory."""
    classes: Annotated[int, Meta(ge=2, le=256)] = len(SCENE_CLASSES)
    semantic_pooling: Literal["hard", "soft"] = "hard"

    length_m: Metres = 60.0
    breadth_m: Metres = 30.0
    origin_x_m: Annotated[float, Meta(ge=-20, le=20)] = 0.0
    """How far ahead of the logs' ego origin the window is centred. The model's ego frame has its origin there."""
    cell_m: Metres = 0.3
    nearest_m: Metres = 1.0
    """Depth of the first depth bin."""
    depth_step_m: Metres = 0.5
    depth_bins: Annotated[int, Meta(ge=2, le=256)] = 68
    lifted_width: Width = 256
    bev_width: Width = 256
    semantic_width: Width = 32

    fusion: Literal["none", "naive", "cva", "cva+snf"] = "cva+snf"
    fusion_heads: Count = 8
    fusion_samples: Count = 2
    filter_width: Width = 32

    decoder: Literal["maptr", "vectormapnet", "ridges"] = "maptr"
    queries: Literal["learned", "masks", "proposals"] = "learned"
    """``masks`` is MGMap's query initialization. ``proposals`` starts each query from a line regressed from the BEV."""
    width: Width = 256
    layers: Count = 6
    heads: Count = 8
    samples: Count = 4
    instances: Annotated[int, Meta(ge=1, le=300)] = 50
    extra_instances: Annotated[int, Meta(ge=0, le=1000)] = 300
    """Number of auxiliary queries for one-to-many training."""
    points: Annotated[int, Meta(ge=2, le=100)] = 20
    dimensions: Literal[2, 3] = 2
    dropout: Annotated[float, Meta(ge=0, le=0.9)] = 0.1

    selector: Literal["resnet18", "small"] = "resnet18"

    def __post_init__(self) -> None:
        if not 8 <= min(self.grid_shape) <= max(self.grid_shape) <= 512:
            raise ValueError(
                f"length_m and breadth_m must each span 8 to 512 cells of cell_m={self.cell_m}, got {self.grid_shape}"
            )
        if self.encoder == "surfaces" and (self.backbone or self.semantics != "own"):
            raise ValueError(
                "encoder=surfaces takes no backbone and only semantics=own, "
                f"got backbone={self.backbone!r} and semantics={self.semantics!r}"
            )
        if self.context_m and self.encoder != "surfaces":
            raise ValueError(f"context_m must be 0 unless encoder=surfaces, got {self.context_m}")
        if self.width % min(self.width, 32):
            raise ValueError(f"width must be at most 32 or a multiple of 32, got {self.width}")
        if self.bev_width % self.heads or self.bev_width % self.fusion_heads:
            raise ValueError(
                f"bev_width must be a multiple of heads={self.heads} and of fusion_heads={self.fusion_heads}, "
                f"got {self.bev_width}"
            )

    @property
    def segmenter(self) -> str | None:
        """Name or directory of the pretrained segmenter, if the semantics come from one."""
        return None if self.semantics in ("own", "labels") else self.semantics

    @property
    def window(self) -> Window:
        """The perception range in the ego frame."""
        return Window(-self.length_m / 2, self.length_m / 2, -self.breadth_m / 2, self.breadth_m / 2)

    @property
    def grid_shape(self) -> tuple[int, int]:
        """BEV cell counts (X, Y) along the ego's x and y axes, which are a BEV tensor's last two axes."""
        return round(self.length_m / self.cell_m), round(self.breadth_m / self.cell_m)

    @property
    def surface_shape(self) -> tuple[int, int]:
        """The cell counts of a surface map, which covers the same window as the BEV."""
        row_count, column_count = self.grid_shape
        return SURFACE_OVERSAMPLING * row_count, SURFACE_OVERSAMPLING * column_count

    @property
    def extent_m(self) -> tuple[float, ...]:
        """Window size per output axis. Normalized coordinates run from 0 to 1: ``point_m = (p - 0.5) * extent_m``."""
        return (self.length_m, self.breadth_m, MAX_HEIGHT_M - MIN_HEIGHT_M)[: self.dimensions]

    @property
    def strides_px(self) -> tuple[int, int]:
        """Input rows and columns per image feature."""
        return (32, 32) if self.backbone else (2, 4)
