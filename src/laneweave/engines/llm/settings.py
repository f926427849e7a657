"""How maps are tiled and tokenized for a model. Checkpoints store these settings, so inference matches training."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

MAX_COORDINATE_TOKENS = 100_001


class LlmSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Tiling and tokenization settings. A checkpoint that lacks a setting gets its default."""

    layout: Literal["paper", "compact"] = "paper"
    """``paper`` is equation 16. ``compact`` has no punctuation, and adds scores and ego poses."""
    windows: bool = False
    """Whether the compact layout also gives each frame's detection window."""
    digits: bool = False
    """Encode each value as digit tokens instead of one coordinate token."""
    resolution_m: Annotated[float, Meta(ge=0.01, le=1.0)] = 0.1
    range_m: Annotated[float, Meta(ge=50.0, le=5000.0)] = 350.0
    """The maximum absolute value of a coordinate."""
    whole_scenes: bool = True
    """Whether a scene that fits ``range_m`` and ``prompt_tokens`` becomes a single prompt."""
    tile_m: Annotated[float, Meta(ge=12.0, le=1000.0)] = 120.0
    """The side length of a tile's core, the area for which its output is used."""
    margin_m: Annotated[float, Meta(ge=2.0, le=50.0)] = 8.0
    """How far a tile's input extends beyond its core."""
    frames: Annotated[int, Meta(ge=1, le=1000)] = 24
    """The maximum number of frames in a tile."""
    frame_spacing_m: Annotated[float, Meta(ge=0.0, le=100.0)] = 15.0
    canonical_inputs: bool = True
    """Whether detections, like the target lines, start at their smaller endpoint. Otherwise they keep their order."""
    step_m: Annotated[float, Meta(ge=1.0, le=100.0)] = 10.0
    """The maximum segment length of a polyline."""
    prompt_tokens: Annotated[int, Meta(ge=64, le=1_000_000)] = 24_576
    answer_tokens: Annotated[int, Meta(ge=8, le=1_000_000)] = 8_192
    """The maximum length of a completion."""
    drafts: Annotated[int, Meta(ge=1, le=9)] = 1
    """The ensemble size: how often a site is decoded, each time on a different tile grid."""

    def __post_init__(self) -> None:
        token_count = 2 * self.max_quantized_value + 1
        if token_count > MAX_COORDINATE_TOKENS:
            raise ValueError(
                f"range_m={self.range_m:g} and resolution_m={self.resolution_m:g} need {token_count:,} coordinate "
                f"tokens, but the maximum is {MAX_COORDINATE_TOKENS:,}"
            )
        min_range_m = 1.5 * (self.tile_m + 2 * self.margin_m)
        if self.range_m < min_range_m:
            raise ValueError(
                f"range_m must be at least 1.5 * (tile_m + 2 * margin_m) = {min_range_m:g}, got {self.range_m:g}"
            )

    @property
    def max_quantized_value(self) -> int:
        """``range_m`` in units of ``resolution_m``."""
        return round(self.range_m / self.resolution_m)
