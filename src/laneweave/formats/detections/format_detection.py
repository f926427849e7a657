"""Selection of a file's reader from its content."""

import codecs
import io
import re
from pathlib import Path

import msgspec

from laneweave.formats.detections.detection_file import DetectionFile, NoDetectionsError
from laneweave.formats.detections.drive_log import read_drive_log
from laneweave.formats.detections.pickled_results import read_results_pickle
from laneweave.formats.detections.results import read_results_json
from laneweave.formats.detections.table import build_table_detections
from laneweave.formats.detections.table_columns import find_csv_header, read_csv_columns
from laneweave.formats.parsing.file_errors import read_open_file
from laneweave.formats.parsing.json_values import decode_json
from laneweave.formats.parsing.safe_pickle import PICKLE_SUFFIXES, is_pickle
from laneweave.formats.parsing.text_table import Header
from laneweave.runtime.errors import InputError

LOG_SUFFIXES = (".jsonl", ".ndjson")
ARROW_CSV_BYTES = 200_000
"""Above this size, pyarrow's CSV parser is worth its import time."""
_DETECTION_SUFFIXES = (*LOG_SUFFIXES, ".json", *PICKLE_SUFFIXES)
_IDENTIFYING_KEY = re.compile(rb'"(format_version|results|map_results|drive|timestamp_ns|token|pose)"\s*:')
_SYNTAX_DECODER = msgspec.json.Decoder(msgspec.Raw)
_EXPECTED_FORMATS = (
    "expected a drive log or a CSV table in UTF-8, a Parquet table, "
    "or the results of StreamMapNet, MapTracker, SparseDrive, MapTR or VAD"
)
_CSV_SUFFIXES = (".csv", ".tsv")
_HEAD_BYTES = 1 << 17
_PARQUET_MAGIC = b"PAR1"


def read_detection_file(path: Path) -> DetectionFile:
    """Read a file in any supported format.

    The suffix only decides whether unreadable content is corrupt (``InputError``) or is another kind of file
    (``NoDetectionsError``).
    """
    suffix = path.suffix.lower()
    with io.BufferedReader(path.open("rb", buffering=0), _HEAD_BYTES) as file:
        head = file.peek().removeprefix(codecs.BOM_UTF8)
        if head.startswith(_PARQUET_MAGIC):
            from laneweave.formats.detections.arrow_tables import read_parquet_table  # pyarrow is slow to import.

            return build_table_detections(path, read_parquet_table(path))
        if not (suffix in _DETECTION_SUFFIXES or is_pickle(path, head) or head.lstrip().startswith(b"{")):
            if not head or (suffix not in _CSV_SUFFIXES and b"category" not in head.lower()):
                raise NoDetectionsError(f"{path}: {_EXPECTED_FORMATS if head else 'the file is empty'}")
            header = find_csv_header(path, head)
            return _read_csv(path, read_open_file(path, file), header)
        content = read_open_file(path, file)
    if not content or content.isspace():
        raise InputError(f"{path}: the file is empty")
    detections = read_results_pickle(path, content) if is_pickle(path, head) else _read_json(path, suffix, content)
    if not len(detections):
        raise InputError(f"{path}: the file is empty: it holds no frames")
    return detections


def _read_csv(path: Path, content: bytes, header: Header) -> DetectionFile:
    columns = None
    if len(content) > ARROW_CSV_BYTES:
        from laneweave.formats.detections.arrow_tables import read_regular_csv

        columns = read_regular_csv(path, content, header)
    return build_table_detections(path, columns or read_csv_columns(path, content, header))


def _read_json(path: Path, suffix: str, content: bytes) -> DetectionFile:
    match = _IDENTIFYING_KEY.search(content)
    first_key = match[1] if match else None
    if first_key in (b"results", b"map_results") and (b'"vectors"' in content or b'"meta"' in content):
        return read_results_json(path, content)
    if suffix in LOG_SUFFIXES or (first_key not in (None, b"format_version") and b'"elements"' in content):
        return read_drive_log(path, content)
    if suffix in _DETECTION_SUFFIXES:
        decode_json(_SYNTAX_DECODER, content, str(path))  # Raises if the file is corrupt, so that it is not skipped.
    raise NoDetectionsError(
        f"{path}: {_EXPECTED_FORMATS}" + (", but this is a map" if b'"elements"' in content else "")
    )
