"""Read Feather with a bound on its decompressed size, which is checked before anything is decompressed.

pyarrow does not expose that size. The Arrow IPC format prefixes each compressed buffer with it, and lists the buffers
in FlatBuffers metadata. The field indices here are those of ``File.fbs`` and ``Message.fbs`` in the Arrow format.
"""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pyarrow
from pyarrow import feather

from laneweave.formats.parsing.limits import FEATHER_BYTES

_MAGIC = b"ARROW1"
_CONTINUATION_MARKER = b"\xff" * 4
_FOOTER_DICTIONARIES = 2
_FOOTER_RECORD_BATCHES = 3
_MESSAGE_HEADER = 2
_DICTIONARY_DATA = 1
_BATCH_NODES = 1
_BATCH_BUFFERS = 2
_BATCH_COMPRESSION = 3
# Offset, metadata length and body length.
_BLOCK = struct.Struct("<qi4xq")
# A node's length and null count, or a buffer's offset and length.
_PAIR = struct.Struct("<qq")
# Charging for every entry bounds the time for a footer that lists one batch many times.
_ENTRY_OVERHEAD_BYTES = 256


class _FlatTable(NamedTuple):
    """A FlatBuffers table that starts at ``position``."""

    content: bytes
    position: int

    def find_field(self, index: int) -> int | None:
        """Return the position of the table or vector to which a field refers, or ``None`` if it is absent."""
        vtable = self.position - _read_integer("<i", self.content, self.position)
        entry = 4 + 2 * index
        has_entry = entry < _read_integer("<H", self.content, vtable)
        offset = _read_integer("<H", self.content, vtable + entry) if has_entry else 0
        return _resolve_offset(self.content, self.position + offset) if offset else None

    def get_table(self, index: int) -> _FlatTable:
        position = self.find_field(index)
        if position is None:
            raise ValueError("a message has no record batch")
        return _FlatTable(self.content, position)

    def iterate_structs(self, index: int, layout: struct.Struct) -> Iterator[tuple[int, ...]]:
        if (position := self.find_field(index)) is not None:
            for item in range(_read_integer("<I", self.content, position)):
                yield layout.unpack_from(self.content, position + 4 + item * layout.size)


def read_feather_columns(path: Path, columns: list[str]) -> pyarrow.Table:
    """Read ``columns`` of a file within ``FEATHER_BYTES``. A corrupt file raises ``ValueError`` or a pyarrow error."""
    FEATHER_BYTES.check_count(path.stat().st_size, path)
    content = path.read_bytes()
    if content.startswith(_MAGIC) or content.endswith(_MAGIC):  # Version 1 has no compression.
        byte_count = 0
        try:
            for size in _iterate_decoded_sizes(content):
                byte_count += max(size, 0) + _ENTRY_OVERHEAD_BYTES
                FEATHER_BYTES.check_count(byte_count, path)
        except struct.error, OverflowError:
            raise ValueError("the metadata is truncated or corrupt") from None
    return feather.read_table(pyarrow.BufferReader(content), columns, use_threads=False)


def _iterate_decoded_sizes(content: bytes) -> Iterator[int]:
    """Yield the decompressed size of each buffer, and 8 bytes for each value that has none, such as a null."""
    footer_end = len(content) - len(_MAGIC) - 4
    footer = _FlatTable(content, _resolve_offset(content, footer_end - _read_integer("<i", content, footer_end)))
    for field in (_FOOTER_DICTIONARIES, _FOOTER_RECORD_BATCHES):
        for start, metadata_length, _ in footer.iterate_structs(field, _BLOCK):
            root = start + (8 if content.startswith(_CONTINUATION_MARKER, start) else 4)
            header = _FlatTable(content, _resolve_offset(content, root)).get_table(_MESSAGE_HEADER)
            batch = header.get_table(_DICTIONARY_DATA) if field == _FOOTER_DICTIONARIES else header
            yield metadata_length
            # Arrow 0.17 named the codec in the message's custom metadata.
            is_compressed = (
                batch.find_field(_BATCH_COMPRESSION) is not None
                or content.find(b"ARROW:experimental_compression", start, start + metadata_length) >= 0
            )
            for offset, length in batch.iterate_structs(_BATCH_BUFFERS, _PAIR):
                has_prefix = is_compressed and length >= 8
                yield max(length, _read_integer("<q", content, start + metadata_length + offset) if has_prefix else 0)
            for value_count, null_count in batch.iterate_structs(_BATCH_NODES, _PAIR):
                yield 8 * value_count if null_count else value_count


def _read_integer(code: str, content: bytes, position: int) -> int:
    if position < 0:
        raise struct.error
    return int(struct.unpack_from(code, content, position)[0])


def _resolve_offset(content: bytes, position: int) -> int:
    return position + _read_integer("<I", content, position)
