"""The parameters that all towns of an output directory share."""

import msgspec

SCHEMATIC = "schematic"
REALISTIC = "realistic"
STYLES = (SCHEMATIC, REALISTIC)


class RenderConfig(msgspec.Struct, frozen=True, omit_defaults=True):
    """The content of ``rendering.json``."""

    seed: int
    passes: int
    frames: int
    style: str = SCHEMATIC
