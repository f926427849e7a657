"""A store's Parquet files: one for each drive and each tile. They are content-addressed, so writes are idempotent."""

import hashlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from laneweave.fleet.stitching import ElementPiece
from laneweave.model import AttributeSpan, Drive, Lines, MapElement, Reference, Trajectory
from laneweave.model.arrays import Floats, Ints, compute_offsets
from laneweave.model.attributes import normalize_detected_attributes
from laneweave.model.categories import normalize_category
from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import write_atomically
from laneweave.store.layout import DRIVES_DIRECTORY, TILES_DIRECTORY, get_file_path
from laneweave.store.records import DriveFile

FRAMES_PER_ROW_GROUP = 256

_ELEMENT_FIELD_TYPES = {
    "id": pa.int64(),
    "category": pa.string(),
    "score": pa.float64(),
    "frames": pa.int64(),
    "drives": pa.int64(),
    "uncertainty_m": pa.float64(),
}
"""The fields of ``MapElement`` that a tile stores as plain columns."""
_REQUIRED_COLUMNS = {
    DRIVES_DIRECTORY: {
        "frame",
        "timestamp_ns",
        "token",
        "site_from_ego",
        "category",
        "score",
        "attributes",
        "points_m",
    },
    TILES_DIRECTORY: {*_ELEMENT_FIELD_TYPES, "attributes", "head_is_cut", "tail_is_cut", "axes", "points_m"},
}


class DamagedFileError(InputError):
    """A file of the store is missing or corrupt."""


class EncodedDrive(NamedTuple):
    """The content of a drive's file."""

    table: pa.Table
    digest: str
    """Covers everything but the drive's name, reference and accuracies, and the order of its frames."""


class _DriveHeader(msgspec.Struct):
    """What ``read_drive`` needs in place of the catalog. Files of format 1 have none."""

    name: str | None = None
    site: str | None = None
    reference: Reference | None = None


class _ElementExtras(msgspec.Struct, omit_defaults=True):
    """The fields of ``MapElement`` that few elements have. A tile without any lacks their column."""

    spans: Sequence[AttributeSpan] = ()
    heading_rad: float | None = None


def encode_drive(drive: Drive, traversal_indices: Ints) -> EncodedDrive:
    """Build one row per frame, grouped by the (F,) ``traversal_indices``."""
    sort_times_ns = np.zeros(len(drive)) if drive.timestamps_ns is None else drive.timestamps_ns
    order = np.lexsort((*drive.site_from_ego[:, :2].reshape(-1, 8).T, sort_times_ns, traversal_indices))
    drive = drive.take(order)
    lines = drive.gather_detections()
    line_offsets = np.searchsorted(lines.frame_ids, np.arange(len(drive) + 1))
    categories = [lines.categories[category_id] for category_id in lines.category_ids.tolist()]
    attributes: list[str | None] = [None] * len(lines)
    for line, values in lines.attributes.items():
        attributes[line] = msgspec.json.encode(values, order="sorted", enc_hook=np.generic.item).decode()
    times_ns = [None] * len(drive) if drive.timestamps_ns is None else drive.timestamps_ns.tolist()
    json_values = msgspec.json.encode((drive.site, categories, attributes, times_ns, drive.tokens))
    digest = _compute_digest(
        (drive.site_from_ego, line_offsets, lines.offsets, lines.points_m, lines.scores, json_values)
    )
    axis_count = lines.points_m.shape[1]
    columns = {
        "frame": order,
        "timestamp_ns": pa.array(times_ns, pa.int64()),
        "token": pa.array(drive.tokens or [None] * len(drive), pa.string()),
        "site_from_ego": _build_lists(drive.site_from_ego.ravel(), 16 * np.arange(len(drive) + 1)),
        "category": _build_lists(pa.array(categories, pa.string()), line_offsets),
        "score": _build_lists(lines.scores, line_offsets),
        "attributes": _build_lists(pa.array(attributes, pa.string()), line_offsets),
        "points_m": _build_lists(_build_lists(lines.points_m.ravel(), axis_count * lines.offsets), line_offsets),
    }
    if drive.accuracies_m is not None:
        columns["accuracy_m"] = drive.accuracies_m
    return EncodedDrive(pa.table(columns, metadata={"axes": str(axis_count)}), digest)


def write_drive(path: Path, drive: Drive, table: pa.Table, site: str | None) -> None:
    """Write the ``table`` from ``encode_drive``, with the drive's name, reference and ``site`` as metadata."""
    header = msgspec.json.encode(_DriveHeader(drive.name, site, drive.reference))
    _write_table(table.replace_schema_metadata(table.schema.metadata | {b"drive": header}), path, FRAMES_PER_ROW_GROUP)


def read_frames(root: Path, digest: str, drive_name: str, rows: Ints) -> Drive:
    """Read ``rows`` of a drive's file, with uncorrected poses and in the original order of the frames."""
    row_groups, group_indices = np.unique(rows // FRAMES_PER_ROW_GROUP, return_inverse=True)
    with _open_drive_file(root, digest, drive_name) as parquet_file:
        table = parquet_file.read_row_groups(row_groups.tolist(), use_threads=False)
        table_rows = group_indices * FRAMES_PER_ROW_GROUP + rows % FRAMES_PER_ROW_GROUP
        return _decode_drive(table.take(table_rows[table["frame"].to_numpy()[table_rows].argsort()]), drive_name)


def read_drive(root: Path, digest: str) -> Drive:
    """Read a full drive with uncorrected poses, from its file alone. One of format 1 is named after its digest."""
    with _open_file(root / DRIVES_DIRECTORY, digest) as parquet_file:
        table = parquet_file.read(use_threads=False)
        table = table.take(table["frame"].to_numpy().argsort())
        header = msgspec.json.decode(table.schema.metadata.get(b"drive", b"{}"), type=_DriveHeader)
        tokens = None if table["token"].null_count else tuple(table["token"].to_pylist())
        drive = _decode_drive(table, header.name or digest)
    return replace(drive, site=header.site, tokens=tokens, reference=header.reference)


def read_trajectory(root: Path, file: DriveFile, drive_name: str) -> Trajectory:
    """Read only a drive's corrected poses and its times, in the original order of the frames."""
    with _open_drive_file(root, file.digest, drive_name) as parquet_file:
        table = parquet_file.read(["frame", "timestamp_ns", "site_from_ego"], use_threads=False)
        table = table.take(table["frame"].to_numpy().argsort())
        site_from_ego = _decode_poses(table)
        times_ns = _decode_times_ns(table)
    if file.correction is not None:
        site_from_ego = file.correction.correct_poses(site_from_ego, times_ns)
    return Trajectory(site_from_ego, times_ns)


def _decode_drive(table: pa.Table, name: str) -> Drive:
    accuracies_m = table["accuracy_m"].to_numpy() if "accuracy_m" in table.column_names else None
    times_ns = _decode_times_ns(table)
    return Drive(name, _decode_poses(table), _decode_lines(table), timestamps_ns=times_ns, accuracies_m=accuracies_m)


def _decode_lines(table: pa.Table) -> Lines:
    axis_count = int(table.schema.metadata[b"axes"])
    polylines_m, line_counts = _flatten_lists(table["points_m"])
    coordinates_m, coordinate_counts = _flatten_lists(polylines_m)
    category_names, _ = _flatten_lists(table["category"])
    scores, _ = _flatten_lists(table["score"])
    attributes, _ = _flatten_lists(table["attributes"])
    spellings = category_names.dictionary_encode()
    # Format 1 has the spellings of the input.
    categories, category_ids = np.unique(
        np.array([normalize_category(text) for text in spellings.dictionary.to_pylist()], object), return_inverse=True
    )
    attribute_texts = attributes.to_pylist() if attributes.null_count < len(attributes) else ()
    return Lines(
        coordinates_m.to_numpy().reshape(-1, axis_count),
        compute_offsets(coordinate_counts // axis_count),
        np.repeat(np.arange(len(table)), line_counts),
        category_ids[spellings.indices.to_numpy()],
        tuple(categories),
        scores.to_numpy(),
        {
            line: normalize_detected_attributes(msgspec.json.decode(text))
            for line, text in enumerate(attribute_texts)
            if text
        },
    )


def _decode_poses(table: pa.Table) -> Floats:
    values, _ = _flatten_lists(table["site_from_ego"])
    return values.to_numpy().reshape(-1, 4, 4)


def _decode_times_ns(table: pa.Table) -> Ints | None:
    return None if table["timestamp_ns"].null_count else table["timestamp_ns"].to_numpy()


def write_tile(root: Path, pieces: Sequence[ElementPiece]) -> str:
    """Write one row per piece, and return the file's digest."""
    elements = [piece.element for piece in pieces]
    field_values = {name: [getattr(element, name) for element in elements] for name in _ELEMENT_FIELD_TYPES}
    attributes = [msgspec.json.encode(element.attributes).decode() for element in elements]
    coordinates_m = np.concatenate([np.empty(0), *(element.points.ravel() for element in elements)])
    offsets = compute_offsets([element.points.size for element in elements])
    is_clipped = np.array([piece.is_clipped for piece in pieces], bool).reshape(-1, 2)
    extras = [_encode_extras(element) for element in elements]
    columns = {name: pa.array(field_values[name], type_) for name, type_ in _ELEMENT_FIELD_TYPES.items()} | {
        "attributes": pa.array(attributes, pa.string()),
        "head_is_cut": is_clipped[:, 0].copy(),
        "tail_is_cut": is_clipped[:, 1].copy(),
        "axes": np.array([element.points.shape[1] for element in elements], np.int8),
        "points_m": _build_lists(coordinates_m, offsets),
    }
    if any(extras):
        field_values["extras"] = extras
        columns["extras"] = pa.array(extras, pa.string())
    digest = _compute_digest((msgspec.json.encode((field_values, attributes)), is_clipped, offsets, coordinates_m))
    _write_table(pa.table(columns), get_file_path(root / TILES_DIRECTORY, digest))
    return digest


def _encode_extras(element: MapElement) -> str | None:
    if not element.spans and element.heading_rad is None:
        return None
    return msgspec.json.encode(_ElementExtras(element.spans, element.heading_rad)).decode()


class TilePieces(Sequence[ElementPiece]):
    """The pieces in a tile's file. They are held as columns, which take a fraction of the memory of elements."""

    def __init__(self, root: Path, digest: str) -> None:
        with _open_file(root / TILES_DIRECTORY, digest) as parquet_file:
            table = parquet_file.read(use_threads=False)
        coordinates_m, coordinate_counts = _flatten_lists(table["points_m"])
        self._coordinates_m = coordinates_m.to_numpy().copy()
        self._offsets = compute_offsets(coordinate_counts)
        self._axis_counts = table["axes"].to_numpy().copy()
        self._categories = list(map(sys.intern, table["category"].to_pylist()))
        self._attributes = list(map(sys.intern, table["attributes"].to_pylist()))
        self._extras = table["extras"].to_pylist() if "extras" in table.column_names else None
        self._numeric_fields = {
            name: table[name].to_numpy().copy() for name in _ELEMENT_FIELD_TYPES if name != "category"
        }
        self._is_clipped = np.column_stack((table["head_is_cut"].to_numpy(), table["tail_is_cut"].to_numpy()))

    def __len__(self) -> int:
        return len(self._categories)

    def __getitem__(self, row: int) -> ElementPiece:  # type: ignore[override]
        fields = {name: values[row].item() for name, values in self._numeric_fields.items()}
        if np.isnan(fields["uncertainty_m"]):
            fields["uncertainty_m"] = None
        if self._extras and self._extras[row]:
            fields |= msgspec.structs.asdict(msgspec.json.decode(self._extras[row], type=_ElementExtras))
        points_m = self._coordinates_m[self._offsets[row] : self._offsets[row + 1]].reshape(-1, self._axis_counts[row])
        attributes = msgspec.json.decode(self._attributes[row])
        element = MapElement(self._categories[row], points_m, attributes=attributes, **fields)
        return ElementPiece(element, tuple(self._is_clipped[row].tolist()))


def is_file_intact(directory: Path, digest: str) -> bool:
    """Return whether a file exists, has its columns, and matches the checksums of its pages."""
    try:
        with _open_file(directory, digest) as parquet_file:
            table = parquet_file.read(use_threads=False)
    except DamagedFileError:
        return False
    return _REQUIRED_COLUMNS[directory.name] <= set(table.column_names)


def _compute_digest(values: Iterable[np.ndarray | bytes]) -> str:
    """Hash the values instead of the file, whose bytes depend on PyArrow's version."""
    digest = hashlib.sha256()
    for value in values:
        digest.update(value if isinstance(value, bytes) else np.ascontiguousarray(value).tobytes())
    return digest.hexdigest()[:32]


def _write_table(table: pa.Table, path: Path, row_group_size: int | None = None) -> None:
    stream = pa.BufferOutputStream()
    pq.write_table(
        table,
        stream,
        row_group_size,
        use_dictionary=False,
        compression="zstd",
        write_statistics=False,
        write_page_checksum=True,
    )
    write_atomically(path, stream.getvalue().to_pybytes())


@contextmanager
def _open_file(directory: Path, digest: str, remedy: str = "") -> Iterator[pq.ParquetFile]:
    """Open a file for reading, and raise ``DamagedFileError`` if it is missing or corrupt."""
    path = get_file_path(directory, digest)
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            yield file
    except MemoryError:  # PyArrow's is also an ArrowException.
        raise
    except (OSError, pa.ArrowException, KeyError, ValueError) as error:  # The footer has no checksum.
        raise DamagedFileError(f"cannot read {path}, which is part of the store: {error}{remedy}") from None


def _open_drive_file(root: Path, digest: str, drive_name: str) -> AbstractContextManager[pq.ParquetFile]:
    remedy = f". It holds the drive {drive_name!r}: add that drive again to restore the file, or remove the drive"
    return _open_file(root / DRIVES_DIRECTORY, digest, remedy)


def _build_lists(values: pa.Array | np.ndarray, offsets: np.ndarray) -> pa.Array:
    return pa.LargeListArray.from_arrays(offsets, values)


def _flatten_lists(lists: pa.Array | pa.ChunkedArray) -> tuple[pa.Array, np.ndarray]:
    """Return the concatenated values of ``lists``, and the length of each list."""
    lists = lists.combine_chunks() if isinstance(lists, pa.ChunkedArray) else lists
    return lists.flatten(), np.diff(lists.offsets.to_numpy())
