"""What a store remembers of its exports: each map as it was exported, and the ids of the latest lanes.

These files are outside the catalog, so an export needs only the shared lock and leaves an older format as it is.
"""

import hashlib
import os
import re
import stat
from compression import zstd
from pathlib import Path

import msgspec
import numpy as np

from laneweave.editing.lane_ids import LaneIds
from laneweave.formats.maps.map_json import encode_map, parse_map
from laneweave.formats.parsing.file_errors import translate_read_errors
from laneweave.model import Map
from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import encode_file_stem, replace_atomically, write_atomically

EXPORTS_DIRECTORY = "exports"
LANE_IDS_DIRECTORY = "lane-ids"
DIGEST_BYTES = 8
_SUFFIX = ".json.zst"


class _LaneIdsRecord(msgspec.Struct):
    ids: list[int]
    centerlines_m: list[list[list[float]]]
    next_id: int


def is_store_writable(root: Path) -> bool:
    """Return whether ``root`` is writable. The superuser, too, respects a directory that was made read-only."""
    return os.access(root, os.W_OK) and bool(root.stat().st_mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH))


def compute_map_digest(map_: Map) -> str:
    digest = hashlib.blake2b(digest_size=DIGEST_BYTES)
    for chunk in encode_map(map_):
        digest.update(chunk)
    return digest.hexdigest()


def write_export_record(root: Path, site: str, map_: Map) -> str:
    """Keep a copy of ``map_``, named after its content, and return its digest."""
    digest = hashlib.blake2b(digest_size=DIGEST_BYTES)
    compressor = zstd.ZstdCompressor()
    blocks = []
    for chunk in encode_map(map_):
        digest.update(chunk)
        blocks.append(compressor.compress(chunk))
    path = root / EXPORTS_DIRECTORY / encode_file_stem(site) / f"{digest.hexdigest()}{_SUFFIX}"
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.writelines([*blocks, compressor.flush()])
    return digest.hexdigest()


def list_export_digests(root: Path, site: str) -> list[str]:
    """Return the digests of the recorded exports of ``site``."""
    paths = (root / EXPORTS_DIRECTORY / encode_file_stem(site)).glob(f"*{_SUFFIX}")
    return sorted(match[1] for path in paths if (match := re.match(rf"([0-9a-f]{{{2 * DIGEST_BYTES}}})\.", path.name)))


def read_export_record(root: Path, site: str, digest: str) -> Map:
    """Return the export of ``site`` with ``digest``, which is one of ``list_export_digests``."""
    path = root / EXPORTS_DIRECTORY / encode_file_stem(site) / f"{digest}{_SUFFIX}"
    content = _read_compressed(path)
    if hashlib.blake2b(content, digest_size=DIGEST_BYTES).hexdigest() != digest:
        raise InputError(f"{path} is damaged: restore it from a backup, or delete it and edit a new export")
    return parse_map(content.decode())


def read_lane_ids(root: Path, site: str) -> LaneIds:
    """Return the lanes of the latest export of ``site`` that had any."""
    path = _get_lane_ids_path(root, site)
    if not path.exists():
        return LaneIds([], [], 0)
    try:
        record = msgspec.json.decode(_read_compressed(path), type=_LaneIdsRecord)
    except msgspec.DecodeError:
        raise InputError(f"{path} is damaged: restore it from a backup, or delete it to get new lane ids") from None
    return LaneIds(record.ids, [np.array(line_m) for line_m in record.centerlines_m], record.next_id)


def write_lane_ids(root: Path, site: str, lane_ids: LaneIds) -> None:
    record = _LaneIdsRecord(lane_ids.ids, [line_m.tolist() for line_m in lane_ids.centerlines_m], lane_ids.next_id)
    write_atomically(_get_lane_ids_path(root, site), zstd.compress(msgspec.json.encode(record)))


def _get_lane_ids_path(root: Path, site: str) -> Path:
    return root / LANE_IDS_DIRECTORY / f"{encode_file_stem(site)}{_SUFFIX}"


def _read_compressed(path: Path) -> bytes:
    """Return the file's content, which is empty if it does not decompress."""
    with translate_read_errors(path, "store file"):
        content = path.read_bytes()
    try:
        return zstd.decompress(content)
    except zstd.ZstdError:
        return b""
