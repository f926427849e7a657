"""Poses from a log of NMEA 0183 sentences."""

import math
import re
from dataclasses import dataclass
from datetime import date, datetime, time
from pathlib import Path

from pynmeagps import VALCKSUM, VALNONE, NMEAMessage, NMEAMessageError, NMEAParseError, NMEAReader, NMEATypeError

from laneweave.formats.parsing.file_errors import create_locator
from laneweave.formats.parsing.pose_table import PoseSelection, PoseTable
from laneweave.formats.parsing.time_columns import UNIX_TIME_RANGE_NS, convert_datetime_to_ns
from laneweave.formats.poses.tracks import TrackPoint, build_track_table
from laneweave.model.drop_reasons import DropReason
from laneweave.runtime.errors import InputError

# Loggers surround sentences with their own timestamps, and receivers with binary messages. P marks proprietary ones.
_SENTENCE = re.compile(rb"\$[A-OQ-Z][A-Z](?:RMC|GGA|GNS|GLL|GST|ZDA),[^$*\r\n]{0,200}(\*[0-9A-Fa-f]{2})?")
_DAY_NS = 86_400 * 10**9
_UNIX_EPOCH_DATE = date(1970, 1, 1)


@dataclass(slots=True)
class _Epoch:
    """The values of consecutive sentences that have the same time of day."""

    line_number: int
    time_of_day: time
    day: date | None = None
    position_deg: tuple[float, float] | None = None
    """Longitude and latitude."""
    is_void: bool = False
    height_m: float | None = None
    accuracy_m: float | None = None

    def add_sentence(self, message: NMEAMessage) -> None:
        fields = {name: value for name, value in vars(message).items() if value != ""}
        if fields.get("status") == "V" or fields.get("quality") == 0 or set(fields.get("posMode", "")) == {"N"}:
            self.is_void = True  # Without a fix, a receiver repeats its last position and may not know the date.
            return
        if message.msgID == "ZDA" and fields.keys() >= {"year", "month", "day"}:
            self.day = date(fields["year"], fields["month"], fields["day"])
        self.day = fields.get("date", self.day)
        if fields.keys() >= {"lon", "lat"}:
            self.position_deg = (float(fields["lon"]), float(fields["lat"]))
        if "alt" in fields:
            self.height_m = float(fields["alt"])
        # HDOP describes only the satellites' geometry. GST alone gives standard deviations in metres.
        if fields.keys() >= {"stdLat", "stdLong"}:
            self.accuracy_m = math.hypot(fields["stdLat"], fields["stdLong"]) / math.sqrt(2)


def read_nmea(path: Path, content: bytes, selection: PoseSelection) -> PoseTable:
    """Read the fixes of RMC, GGA, GNS and GLL sentences from any talker, and count the corrupt sentences.

    A log without a date (RMC or ZDA) takes it from the timestamps in ``selection``.
    """
    epochs, corrupt_count = _parse_epochs(content)
    epochs = [epoch for epoch in epochs if epoch.position_deg or epoch.is_void]
    if not any(epoch.position_deg and not epoch.is_void for epoch in epochs):
        raise InputError(
            f"{path}: no RMC, GGA, GNS or GLL sentence has a valid fix (corrupt sentences: {corrupt_count:,})"
        )
    points = []
    previous_ns = _find_start_time_ns(path, epochs, selection)
    for epoch in epochs:
        timestamp_ns = convert_datetime_to_ns(datetime.combine(epoch.day or _UNIX_EPOCH_DATE, epoch.time_of_day))
        if epoch.day is None:
            timestamp_ns += round((previous_ns - timestamp_ns) / _DAY_NS) * _DAY_NS
        if epoch.is_void or epoch.position_deg is None:
            points.append(TrackPoint(timestamp_ns, None, None, None))
        else:
            points.append(TrackPoint(timestamp_ns, *epoch.position_deg, epoch.height_m, epoch.accuracy_m))
            previous_ns = timestamp_ns
    locate = create_locator(f"{path}, line", [epoch.line_number for epoch in epochs])
    return build_track_table(path, points, locate, {DropReason.CORRUPT_SENTENCES: corrupt_count})


def _parse_epochs(content: bytes) -> tuple[list[_Epoch], int]:
    """Return the epochs in file order, and the number of sentences that could not be parsed."""
    # The checksum is optional, but where other sentences have one, a sentence without it is truncated.
    has_checksums = any(match[1] for match in _SENTENCE.finditer(content))
    epochs: list[_Epoch] = []
    corrupt_count = 0
    for line_number, line in enumerate(content.splitlines(), 1):
        for match in _SENTENCE.finditer(line):
            try:
                if has_checksums and not match[1]:
                    raise ValueError
                sentence = match[0] if has_checksums else match[0] + b"*00"
                message = NMEAReader.parse(sentence, validate=VALCKSUM if has_checksums else VALNONE)
                if message is None:
                    raise ValueError
                time_of_day = getattr(message, "time", None)
                if isinstance(time_of_day, time):
                    if not epochs or epochs[-1].time_of_day != time_of_day:
                        epochs.append(_Epoch(line_number, time_of_day))
                    epochs[-1].add_sentence(message)
            except NMEAMessageError, NMEAParseError, NMEATypeError, OverflowError, TypeError, ValueError:
                corrupt_count += 1
    return epochs, corrupt_count


def _find_start_time_ns(path: Path, epochs: list[_Epoch], selection: PoseSelection) -> int:
    """Return a Unix time within 12 hours of the first epoch."""
    for epoch in epochs:
        if epoch.day is not None:
            return convert_datetime_to_ns(datetime.combine(epoch.day, epoch.time_of_day))
    start_ns = min(selection.timestamps_ns, default=0)
    if start_ns not in UNIX_TIME_RANGE_NS or max(selection.timestamps_ns) - start_ns > _DAY_NS // 2:
        raise InputError(
            f"{path}: no RMC or ZDA sentence gives the date, and the frames do not determine it: "
            "record one of these sentences, or give the frames Unix timestamps that span at most 12 hours"
        )
    return start_ns
