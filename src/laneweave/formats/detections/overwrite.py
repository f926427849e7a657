"""Whether a drive log may be replaced: only by a log of the same drives."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import msgspec

from laneweave.formats.parsing.limits import FRAME_BYTES
from laneweave.model import Drive
from laneweave.runtime.filesystem import check_writable, encode_file_stem, translate_write_errors
from laneweave.runtime.overwrite import OverwriteError, check_signature

_SIGNATURE = rb'\{"drive":"'

Period = tuple[int, int]
"""A drive's first and last timestamp."""


class _FrameRecord(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """The keys that ``encode_drive_log`` writes. Any other holds data that a new log would not."""

    drive: str
    pose: msgspec.Raw
    elements: msgspec.Raw
    site: str | None = None
    timestamp_ns: int | None = None
    token: str | None = None
    accuracy_m: float | None = None


def check_log_output(path: Path, drives: Iterable[Drive]) -> None:
    """Raise ``InputError`` unless ``drives`` can be written to ``path`` without destroying other data."""
    periods: dict[str, Period | None] = {}
    for drive in drives:
        times_ns = drive.timestamps_ns
        is_ambiguous = drive.name in periods  # Drives of different sites may share a name.
        periods[drive.name] = None if times_ns is None or is_ambiguous else (int(times_ns.min()), int(times_ns.max()))
    _check_log_replaceable(path, periods)


def check_named_logs_output(out: Path, drive_names: Collection[str]) -> None:
    """Check the ``out`` of ``write_drives`` before long work, when only the names of the drives are known."""
    if out.suffix.lower() == ".jsonl":
        _check_log_replaceable(out, dict.fromkeys(drive_names))
        return
    check_writable(out, is_directory=True)
    for name in drive_names:
        _check_log_replaceable(out / f"{encode_file_stem(name)}.jsonl", {name: None})


def _check_log_replaceable(path: Path, new_periods: Mapping[str, Period | None]) -> None:
    """Raise ``InputError`` unless each drive in ``path`` has the name of a new drive, and overlaps it in time.

    Args:
        new_periods: The period of each drive to be written, by name, or ``None`` if it is not known.
    """
    if not check_signature(path, _SIGNATURE, "a drive log"):
        return
    for name, period in _scan_periods(path).items():
        if name not in new_periods:
            raise OverwriteError(path, f"holds another drive, {name[:80]!r},")
        new_period = new_periods[name]
        if period and new_period and (period[1] < new_period[0] or new_period[1] < period[0]):
            raise OverwriteError(path, f"holds another drive named {name[:80]!r}, recorded at another time,")


def _scan_periods(path: Path) -> dict[str, Period | None]:
    decoder = msgspec.json.Decoder(_FrameRecord)
    periods: dict[str, Period | None] = {}
    with translate_write_errors(path), path.open("rb") as file:
        for line in iter(lambda: file.readline(FRAME_BYTES.maximum + 1), b""):
            try:
                frame = decoder.decode(line)
            except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
                raise OverwriteError(path, "is not a drive log that laneweave wrote,") from None
            period = periods.setdefault(frame.drive, None)
            if (time_ns := frame.timestamp_ns) is not None:
                first_ns, last_ns = period or (time_ns, time_ns)
                periods[frame.drive] = (min(first_ns, time_ns), max(last_ns, time_ns))
    return periods
