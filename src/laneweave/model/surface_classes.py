"""The classes that an image pixel or a ground cell is segmented into."""

from enum import IntEnum


class SurfaceClass(IntEnum):
    """The values are stored in label images and index the channels of a segmentation."""

    ROAD = 0
    WHITE_PAINT = 1
    YELLOW_PAINT = 2
    KERB = 3
    """The face and the top of a kerb, painted or not."""
    OTHER_GROUND = 4
    """Pavement, grass and soil."""
    OCCLUDER = 5
    """Everything that is not the ground: vehicles, people, poles, bushes, walls, the sky and the hood."""
