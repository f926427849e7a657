"""A restricted unpickler for plain data, which never imports or calls a global that the pickle names.

Even NumPy's own constructors are unsafe to expose: they allocate any requested size, and an object dtype turns bytes
into pointers. So each allowed global maps to a substitute that validates its arguments.

Hashing a key is unsafe too: nested tuples overflow the stack or take exponential time. Only the pure-Python unpickler
allows its opcode handlers to be overridden, so it is used although it is slower.
"""

import io
import math
import pickle
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from laneweave.formats.parsing.limits import NAME_CHARACTERS
from laneweave.model.arrays import Floats
from laneweave.runtime.errors import InputError

PICKLE_SUFFIXES = (".pkl", ".pickle")
# A pickle can refer to one object any number of times, so its allocations are limited to a multiple of its size.
MAX_EXPANSION = 16
_BASE_BUDGET_BYTES = 200_000_000
_OBJECT_OVERHEAD_BYTES = 200
_PLAIN_DTYPE = re.compile(r"[biufSU][0-9]{1,6}")


def is_pickle(path: Path, head: bytes) -> bool:
    """Return whether a file that starts with ``head`` is a pickle. Protocols 0 and 1 have no magic byte."""
    return head.startswith(pickle.PROTO) or (
        path.suffix.lower() in PICKLE_SUFFIXES and head.startswith((b"(", b"]", b"}"))
    )


class SafePickle:
    """A loaded pickle, with the memory budget that loading and later conversions share.

    ``value`` holds only lists, tuples, dicts with string keys, strings, numbers, arrays and placeholders of tensors.
    """

    def __init__(self, path: Path, content: bytes) -> None:
        self._budget_bytes = _BASE_BUDGET_BYTES + MAX_EXPANSION * len(content)
        file = io.BytesIO(content)
        try:
            if not content.endswith(pickle.STOP):
                raise EOFError
            self.value: Any = _RestrictedUnpickler(file, self._reserve_bytes).load()
            if file.read(1):
                raise InputError("the file holds several concatenated pickles, expected one: save them as one list")
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        except MemoryError:
            raise
        except Exception as error:  # A corrupt pickle can raise nearly anything.
            cause = type(error).__name__
            raise InputError(f"{path}: the pickle is truncated or corrupt ({cause}): copy it again") from None

    def _reserve_bytes(self, byte_count: int) -> None:
        self._budget_bytes -= byte_count + _OBJECT_OVERHEAD_BYTES
        if self._budget_bytes < 0:
            raise InputError(
                f"the pickle expands to over {_BASE_BUDGET_BYTES // 10**6} MB plus {MAX_EXPANSION} times its size, "
                "which is the limit"
            )

    def to_floats(self, value: Any, description: str) -> Floats:
        """Convert a number, an array, or lists nested up to three deep. ``None`` becomes NaN."""
        item_count = 1
        first_item = value
        for _ in range(3):
            if isinstance(first_item, list | tuple) and first_item:
                item_count *= len(first_item)
                first_item = first_item[0]
        if isinstance(first_item, _SkippedTensor):
            raise InputError(f"{description} is a PyTorch tensor, expected a NumPy array: save it with .cpu().numpy()")
        self._reserve_bytes(8 * item_count * (first_item.size if isinstance(first_item, np.ndarray) else 1))
        try:
            if isinstance(first_item, list | tuple) and first_item:
                raise ValueError
            return np.asarray(value, dtype=np.float64)
        except TypeError, ValueError, OverflowError:
            raise InputError(f"{description} must be a regular array of numbers") from None

    def to_pose_row(self, translation: Any, rotation: Any) -> list[float]:
        """Return a row for ``build_poses_from_rows``, which is empty if either part is ``None``."""
        if translation is None or rotation is None:
            return []
        translation = self.to_floats(translation, "a translation")
        rotation = self.to_floats(rotation, "a rotation")
        if translation.size != 3 or rotation.size not in (4, 9):
            raise InputError(
                "a pose needs a translation [x, y, z], and a quaternion [w, x, y, z] or a 3 x 3 matrix, "
                f"got the shapes {translation.shape} and {rotation.shape}"
            )
        return translation.ravel().tolist() + rotation.ravel().tolist()


def parse_pickled_name(value: Any) -> str | None:
    """Return a token, scene name or site name as text, or ``None`` unless ``value`` is a string or an integer."""
    if isinstance(value, str):
        # Unlike JSON, a pickle can hold a lone surrogate, which no output format can encode.
        return value[: NAME_CHARACTERS.maximum + 1].encode(errors="replace").decode()
    return str(value) if isinstance(value, int) and value.bit_length() <= 128 else None


class _SkippedTensor:
    """The substitute for a PyTorch tensor, whose data is never decoded."""

    __slots__ = ()


class _RestrictedDtype:
    """The substitute for ``numpy.dtype``, which accepts only numbers and strings."""

    __slots__ = ("dtype",)

    def __init__(self, code: Any) -> None:
        if not (isinstance(code, str) and _PLAIN_DTYPE.fullmatch(code)):
            raise InputError("the pickle holds an array of objects or records, expected arrays of numbers or strings")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: Any) -> None:
        byte_order = state[1]
        self.dtype = self.dtype.newbyteorder(byte_order)


class _RestrictedArray(np.ndarray):
    """The substitute for ``numpy.ndarray``, whose shape must match the bytes that the pickle holds."""

    reserve_bytes: Callable[[int], None]

    def __setstate__(self, state: Any) -> None:
        _, shape, dtype, is_fortran, data = state
        if not (isinstance(data, bytes) and isinstance(dtype, _RestrictedDtype) and dtype.dtype.itemsize):
            raise TypeError
        if len(shape) > 32 or not all(isinstance(size, int) and 0 <= size <= max(len(data), 2**16) for size in shape):
            raise ValueError
        if math.prod(shape) * dtype.dtype.itemsize != len(data):
            raise ValueError
        self.reserve_bytes(len(data))
        super().__setstate__((1, shape, dtype.dtype, bool(is_fortran), data))  # type: ignore[arg-type]


class _RestrictedUnpickler(pickle._Unpickler):
    """Hashes only short strings, and allocates no buffer that is larger than its data in the file."""

    stack: list[Any]
    memo: dict[int, Any]
    pop_mark: Callable[[], list[Any]]
    read: Callable[[int], bytes]

    def __init__(self, file: io.BytesIO, reserve_bytes: Callable[[int], None]) -> None:
        super().__init__(file)
        self._reserve_bytes = reserve_bytes

    def _set_items(self, keys_and_values: list[Any]) -> None:
        """Update the dict on top of the stack. Skip keys other than short strings, which no reader uses."""
        target = self.stack[-1]
        for key, value in zip(keys_and_values[::2], keys_and_values[1::2], strict=True):
            if type(key) is str and len(key) <= NAME_CHARACTERS.maximum:
                dict.__setitem__(target, key, value)

    def _load_setitem(self) -> None:
        value = self.stack.pop()
        key = self.stack.pop()
        self._set_items([key, value])

    def _load_dict(self) -> None:
        keys_and_values = self.pop_mark()
        self.stack.append({})
        self._set_items(keys_and_values)

    def _load_frozenset(self) -> None:
        self.pop_mark()
        self.stack.append(frozenset())

    def _load_build(self) -> None:
        state = self.stack.pop()
        self.stack[-1].__setstate__(state)

    def _memoize_top(self, index: int) -> None:
        # Picklers assign consecutive indices. Indices with colliding hashes would make the memo slow.
        if not 0 <= index <= len(self.memo) + 1:
            raise ValueError
        self.memo[index] = self.stack[-1]

    def _read_unsigned(self, byte_count: int) -> int:
        return int.from_bytes(self.read(byte_count), "little")

    _OVERRIDES: ClassVar[dict[bytes, Callable[[Any], object]]] = {
        pickle.SETITEM: _load_setitem,
        pickle.SETITEMS: lambda self: self._set_items(self.pop_mark()),
        pickle.DICT: _load_dict,
        pickle.ADDITEMS: lambda self: self.pop_mark(),
        pickle.FROZENSET: _load_frozenset,
        pickle.BUILD: _load_build,
        pickle.PUT: lambda self: self._memoize_top(int(self.readline())),
        pickle.LONG_BINPUT: lambda self: self._memoize_top(self._read_unsigned(4)),
        pickle.BYTEARRAY8: lambda self: self.stack.append(self.read(self._read_unsigned(8))),
        # A view of an array would dangle after a second __setstate__ on that array.
        pickle.READONLY_BUFFER: lambda self: None,
        # These opcodes would bypass find_class through the extension cache that other unpicklers fill.
        **dict.fromkeys((pickle.EXT1, pickle.EXT2, pickle.EXT4), lambda self: self.find_class("copyreg", "extension")),
    }
    dispatch = pickle._Unpickler.dispatch | {opcode[0]: load for opcode, load in _OVERRIDES.items()}  # type: ignore[assignment]

    def find_class(self, module: str, name: str) -> Any:
        substitutes: dict[str, Callable[..., Any]] = {
            "numpy.ndarray": self._construct_array,
            "numpy.dtype": lambda code, align, copy: _RestrictedDtype(code),
            "numpy.core.multiarray._reconstruct": lambda subtype, shape, code: self._create_empty_array(),
            "numpy.core.multiarray.scalar": lambda dtype, data: self._create_array(data, dtype, (), "C").item(),
            "numpy.core.numeric._frombuffer": self._create_array,
            "_codecs.encode": self._encode_latin1,
            "__builtin__.bytes": lambda: b"",
            "builtins.bytes": lambda: b"",
            "collections.OrderedDict": lambda: {},
            # VAD stores its planned trajectories, which no reader uses, as tensors beside the map results.
            "torch.storage._load_from_bytes": lambda data: None,
            "torch._utils._rebuild_tensor_v2": lambda *arguments: _SkippedTensor(),
        }
        substitute = substitutes.get(f"{module.replace('numpy._core', 'numpy.core')}.{name}")
        if substitute is None:
            raise InputError(
                f"the pickle refers to {module[:60]}.{name[:60]}, which is not allowed because loading it could run "
                "code. Save it again with only lists, dicts, strings, numbers and NumPy arrays"
            )
        return substitute

    def _construct_array(self, shape: Any) -> _RestrictedArray:
        """Only an empty array may be constructed, whose state follows. Any other would hold no data from the file."""
        if shape != (0,):
            raise ValueError(f"shape must be (0,), got {shape!r:.40}")
        return self._create_empty_array()

    def _create_empty_array(self) -> _RestrictedArray:
        array = _RestrictedArray((0,))
        array.reserve_bytes = self._reserve_bytes
        return array

    def _create_array(self, data: Any, dtype: Any, shape: Any, order: Any) -> _RestrictedArray:
        array = self._create_empty_array()
        array.__setstate__((1, shape, dtype, order == "F", data))
        return array

    def _encode_latin1(self, text: str, encoding: str) -> bytes:
        self._reserve_bytes(len(text))
        return str.encode(text, "latin1")
