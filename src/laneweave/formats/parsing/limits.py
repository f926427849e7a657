"""Size limits of all readers. ``docs/formats.md`` lists them, and ``map_limits.py`` adds those of maps."""

from collections.abc import Callable
from typing import NamedTuple

from laneweave.model.arrays import Ints
from laneweave.runtime.errors import InputError


class Limit(NamedTuple):
    """The largest accepted count of ``quantity``, and the ``remedy`` that the error message suggests."""

    maximum: int
    quantity: str
    remedy: str

    def check_count(self, count: int, location: object) -> None:
        """Raise ``InputError``, naming ``location``, if ``count`` exceeds the maximum."""
        if count > self.maximum:
            raise InputError(
                f"{location}: over the limit of {self.maximum:,} {self.quantity} (counted {count:,}). {self.remedy}"
            )

    def check_all(self, counts: Ints, locate: Callable[[int], str]) -> None:
        """Check one count per record. ``counts`` must not be empty, and ``locate`` is called only on failure."""
        index = int(counts.argmax())
        if counts[index] > self.maximum:
            self.check_count(counts[index], locate(index))


_CHECK_PATH = "Check that this is the intended file"

FILE_BYTES = Limit(8_000_000_000, "bytes in a file that is read into memory", "Split it into smaller files")
MAP_BYTES = Limit(2 << 30, "bytes in a map file", "Split it into smaller maps")
SETTINGS_BYTES = Limit(16 << 20, "bytes in a settings file", _CHECK_PATH)
SWEEP_BYTES = Limit(256 << 20, "bytes in a lidar sweep", _CHECK_PATH)
DRIVE_BYTES = Limit(1 << 30, "bytes of log in one drive", "Split it into several drives with different names")
FRAME_BYTES = Limit(16_000_000, "bytes of JSON in one record", "Check the file for corruption or missing line breaks")
FRAME_LINES = Limit(2_000, "lines in a frame", "Keep the lines with the highest scores")
LINE_POINTS = Limit(100_000, "points in a line", "Simplify the line")
NAME_CHARACTERS = Limit(1_000, "characters in a name", "Shorten the name")
ROW_BYTES = Limit(65_536, "bytes in a line of a table", _CHECK_PATH)
GPX_BYTES = Limit(256 << 20, "bytes in a GPX file", "Split it into smaller files")
FEATHER_BYTES = Limit(256 << 20, "bytes that a Feather file decompresses to", _CHECK_PATH)
