"""JSON decoding that accepts the NaN and Infinity that Python's ``json`` module writes."""

import re

import msgspec

from laneweave.formats.parsing.limits import FRAME_BYTES
from laneweave.runtime.errors import InputError

# Skips string literals, because a name may contain these words.
_NEXT_NON_FINITE_LITERAL = re.compile(rb'(?:[^"NI]++|"(?:[^"\\]++|\\.)*+")*+(NaN|Infinity)')


def decode_json[T](
    decoder: msgspec.json.Decoder[T], content: bytes | memoryview | msgspec.Raw, location: str, hint: str = ""
) -> T:
    """Decode one JSON value, reading NaN and Infinity as null. An error starts with ``location``, ends in ``hint``."""
    try:
        try:
            return decoder.decode(content)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            return decoder.decode(_replace_non_finite_with_null(content))
    except msgspec.ValidationError as error:
        cause = str(error)
    except RecursionError:
        cause = "the JSON is nested too deeply"
        hint = "The limit depends on the stack size"
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        cause = "the JSON is truncated" if "truncated" in str(error) else f"not JSON in UTF-8 ({error})"
        hint = hint or "Copy or write the file again"
    raise InputError(f"{location}: {cause}. {hint}".rstrip())


def decode_frame[T](
    decoder: msgspec.json.Decoder[T], content: memoryview | msgspec.Raw, location: str, hint: str = ""
) -> T:
    """Like ``decode_json``, for one frame of at most ``FRAME_BYTES``."""
    FRAME_BYTES.check_count(len(content), location)
    return decode_json(decoder, content, location, hint)


def _replace_non_finite_with_null(content: bytes | memoryview | msgspec.Raw) -> bytearray:
    view = memoryview(content)
    result = bytearray()
    start = 0
    while match := _NEXT_NON_FINITE_LITERAL.match(view, start):
        end = match.start(1)
        if view[end - 1 : end] == b"-":
            end -= 1
        result += view[start:end]
        result += b"null"
        start = match.end()
    result += view[start:]
    return result
