"""Whether an existing page or image is laneweave's own, and so may be replaced."""

from pathlib import Path

from PIL import Image, ImageColor

from laneweave.runtime.overwrite import OverwriteError, check_signature
from laneweave.visualization.png import IMAGE_WIDTH_PX
from laneweave.visualization.scene import BACKGROUND_COLOR

_HTML_SIGNATURE = rb'<!doctype html>\s<html lang="en">.*?<script id="scene" type="application/json">\{"origin":'
# The header of an RGB image of laneweave's width, then its pixels. Editors put colour or text chunks in between.
_PNG_SIGNATURE = rb"\x89PNG\r\n\x1a\n.{4}IHDR%b.{4}\x08\x02.{11}IDAT" % b"".join(
    rb"\x%02x" % byte for byte in IMAGE_WIDTH_PX.to_bytes(4)
)


def check_view_output(path: Path) -> None:
    """Raise ``InputError`` unless a ``.png`` image or a page can be written to ``path`` without destroying data."""
    if path.suffix.lower() != ".png":
        check_signature(path, _HTML_SIGNATURE, "a page")
    elif check_signature(path, _PNG_SIGNATURE, "an image") and not _has_background_color(path):
        raise OverwriteError(path, "is not an image that laneweave wrote,")


def _has_background_color(path: Path) -> bool:
    try:
        with Image.open(path) as image:
            return image.getpixel((0, 0)) == ImageColor.getrgb(BACKGROUND_COLOR)
    except OSError, SyntaxError, Image.DecompressionBombError:
        return False
