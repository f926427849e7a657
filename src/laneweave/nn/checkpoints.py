"""Checkpoints: a directory with one safetensors file, whose JSON header describes how to build the model."""

import math
import pickle
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.nn.modules.module import register_module_parameter_registration_hook

from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import PathLike, write_atomically

MAX_CHECKPOINT_BYTES = 16 << 30
SHAPE_MISMATCH_MESSAGE = "its weights do not fit the model that its header describes"
_HEADER_KEY = "laneweave"
_SUPPORTED_DTYPES = ("F64", "F32", "F16", "BF16")

WeightShapes = Mapping[str, list[int]]
"""The shape of each tensor in a file, by name."""


class CheckpointHeader(msgspec.Struct, kw_only=True):
    """The fields that all headers have."""

    format_version: int
    crc32: int | None = None
    """The checksum of the weights. A file without one is read unverified."""


@dataclass(frozen=True)
class CheckpointFormat[H: CheckpointHeader]:
    """Reads and writes one kind of checkpoint."""

    command: str
    """The command that produces these checkpoints, for error messages."""
    file_name: str
    version: int
    header_type: type[H]

    def write_weights(self, directory: PathLike, header: H, weights: Mapping[str, Tensor]) -> None:
        """Atomically write ``weights`` as float32, under ``header`` with their checksum."""
        tensors = {name: tensor.detach().cpu().float().contiguous() for name, tensor in weights.items()}
        header_json = msgspec.json.encode(msgspec.structs.replace(header, crc32=_compute_crc32(tensors))).decode()
        write_atomically(Path(directory) / self.file_name, safetensors.torch.save(tensors, {_HEADER_KEY: header_json}))

    def read_model[M](
        self,
        path: PathLike,
        build_model: Callable[[H, WeightShapes], M],
        get_weights: Callable[[M], Mapping[str, Tensor]],
    ) -> M:
        """Build the model that a checkpoint file or directory describes, on the CPU, and load its weights.

        Args:
            build_model: Builds the model from the header and the shapes of the stored weights.
            get_weights: Returns the model's tensors by stored name. They are overwritten in place.
        """
        file_path = self._resolve_file(path)
        try:
            with safe_open(file_path, "pt") as file:
                header = self._decode_header(file.metadata() or {})
                shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
                model = build_model(header, shapes)
                _load_weights(get_weights(model), file, shapes, header.crc32)
        except (OSError, SafetensorError, msgspec.DecodeError, RecursionError) as error:
            raise InputError(f"{file_path} is not a valid checkpoint from `{self.command}`: {error}") from None
        except InputError as error:
            raise InputError(f"{file_path}: {error}") from None
        return model

    def _resolve_file(self, path: PathLike) -> Path:
        file_path = Path(path).expanduser()
        if not file_path.is_file():
            file_path /= self.file_name
        if not file_path.is_file():
            raise InputError(f"there is no {file_path}: expected a directory from `{self.command}`")
        size_bytes = file_path.stat().st_size
        if size_bytes > MAX_CHECKPOINT_BYTES:
            raise InputError(
                f"{file_path} has {size_bytes:,} bytes, over the limit of {MAX_CHECKPOINT_BYTES >> 30} GB for a "
                "checkpoint"
            )
        return file_path

    def _decode_header(self, metadata: Mapping[str, str]) -> H:
        header_json = metadata.get(_HEADER_KEY)
        if not header_json:
            raise InputError(f"laneweave did not write it: expected a directory from `{self.command}`")
        version = msgspec.json.decode(header_json, type=CheckpointHeader).format_version
        if version != self.version:
            raise InputError(
                f"it has format {version}, but this version reads format {self.version}: upgrade laneweave"
            )
        return msgspec.json.decode(header_json, type=self.header_type)


@contextmanager
def limit_parameter_count(shapes: WeightShapes) -> Iterator[None]:
    """Abort building a network that is much larger than ``shapes``, so that a header alone cannot exhaust memory.

    A trial build on the ``meta`` device would also work, but adds over a second of imports to every load.
    """
    # Twice the stored size, since a network may replace layers during construction.
    remaining_count = 2 * sum(map(math.prod, shapes.values()))
    thread_id = threading.get_ident()

    def count_parameter(module: object, name: str, parameter: Tensor) -> None:
        nonlocal remaining_count
        if threading.get_ident() == thread_id:  # The hook is global.
            remaining_count -= parameter.numel()
            if remaining_count < 0:
                raise InputError(f"{SHAPE_MISMATCH_MESSAGE}, which has over twice as many parameters")

    with register_module_parameter_registration_hook(count_parameter):
        yield


@contextmanager
def translate_pretrained_errors(model_description: str) -> Iterator[None]:
    """Convert the exceptions that transformers raises for a missing or corrupt model to ``InputError``."""
    try:
        yield
    except (OSError, ValueError, RuntimeError, EOFError, SafetensorError, pickle.UnpicklingError) as error:
        reason = (str(error) or "the file is truncated").splitlines()[0]
        raise InputError(f"cannot load {model_description}: {reason}") from None


def _load_weights(weights: Mapping[str, Tensor], file: Any, shapes: WeightShapes, expected_crc32: int | None) -> None:
    expected_shapes = {name: list(tensor.shape) for name, tensor in weights.items()}
    for name in sorted({*shapes, *expected_shapes}):
        if shapes.get(name) != expected_shapes.get(name):
            raise InputError(
                f"{SHAPE_MISMATCH_MESSAGE}: the shape of {name} must be {expected_shapes.get(name, 'absent')}, got "
                f"{shapes.get(name, 'absent')}"
            )
    for name, tensor in weights.items():
        dtype = file.get_slice(name).get_dtype()
        if dtype not in _SUPPORTED_DTYPES:
            raise InputError(
                f"its weight {name} is of the type {dtype}, but must be one of {', '.join(_SUPPORTED_DTYPES)}"
            )
        tensor.data = file.get_tensor(name).float()
        if not tensor.isfinite().all():
            raise InputError(f"its weight {name} contains NaN or infinity")
    if expected_crc32 is not None and expected_crc32 != _compute_crc32(weights):
        raise InputError("its weights have changed since it was written (CRC-32 mismatch): copy the file again")


def _compute_crc32(weights: Mapping[str, Tensor]) -> int:
    checksum = 0
    for name in sorted(weights):
        checksum = zlib.crc32(weights[name].detach().numpy().tobytes(), checksum)
    return checksum
