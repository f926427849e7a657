"""The model file of the learned engine, and inference with ONNX Runtime."""

import io
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import PathLike, write_atomically

FORMAT_VERSION = 1
DEFAULT_WEIGHTS_PATH = Path(__file__).with_name("merger.npz")
MAX_UNCOMPRESSED_BYTES = 64 * 2**20

# Model files store these names.
VERTEX_NETWORK = "stations"
JOIN_NETWORK = "joins"
LINE_NETWORK = "lines"
NETWORK_NAMES = (VERTEX_NETWORK, JOIN_NETWORK, LINE_NETWORK)
RECORDED_SOURCE = "recorded"


@dataclass(frozen=True)
class MergerWeights:
    """The contents of a model file."""

    graphs: Mapping[str, bytes]
    """Serialized ONNX models by network name, for inference."""
    parameters: Mapping[str, np.ndarray] = field(default_factory=dict)
    """The same weights as a PyTorch ``state_dict``, for fine-tuning."""
    recipe: str = ""
    """The training settings as JSON."""

    @property
    def is_tuned_on_recordings(self) -> bool:
        """Whether the last training run used recorded drives in place of simulated ones."""
        return f'"source": "{RECORDED_SOURCE}"' in self.recipe

    @classmethod
    def from_file(cls, path: PathLike) -> Self:
        """Read an ``.npz`` file from ``write_file``. Pickles are rejected, so reading runs no code."""
        try:
            with zipfile.ZipFile(path) as archive:
                if sum(member.file_size for member in archive.infolist()) > MAX_UNCOMPRESSED_BYTES:
                    raise ValueError(f"its uncompressed size exceeds {MAX_UNCOMPRESSED_BYTES >> 20} MB")
            with np.load(path, allow_pickle=False) as arrays:
                version = int(arrays["format_version"])
                if version > FORMAT_VERSION:
                    raise ValueError(
                        f"format_version must be at most {FORMAT_VERSION}, got {version}: upgrade laneweave"
                    )
                parameters = {
                    key.removeprefix("parameter/"): arrays[key] for key in arrays if key.startswith("parameter/")
                }
                graphs = {name: arrays[f"graph/{name}"].tobytes() for name in NETWORK_NAMES}
                return cls(graphs, parameters, str(arrays["recipe"]))
        except (OSError, ValueError, KeyError, TypeError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"cannot read {path} as a model from `laneweave train merger`: {error}") from None

    def write_file(self, path: PathLike) -> None:
        """Write an ``.npz`` file atomically."""
        arrays: dict[str, Any] = {"format_version": FORMAT_VERSION, "recipe": self.recipe}
        arrays |= {f"graph/{name}": np.frombuffer(graph, np.uint8) for name, graph in self.graphs.items()}
        arrays |= {f"parameter/{name}": values for name, values in self.parameters.items()}
        buffer = io.BytesIO()
        np.savez(buffer, **arrays)
        write_atomically(path, buffer.getvalue())

    def run_network(self, name: str, **inputs: np.ndarray) -> list[np.ndarray]:
        """Return the outputs of the network ``name``, one of ``NETWORK_NAMES``."""
        session = self._sessions[name]
        try:
            return session.run(None, inputs)
        except Exception as error:  # ONNX Runtime's exceptions share no narrower base class.
            raise InputError(f"the model's {name} network does not run: {error}") from None

    @cached_property
    def _sessions(self) -> dict[str, Any]:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        # One thread gives the same bytes on any number of cores, and the networks are too small to gain from more.
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        # A memory pattern is valid for one input shape only, and the shape differs for every map.
        options.enable_mem_pattern = False
        try:
            return {
                name: onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
                for name, graph in self.graphs.items()
            }
        except Exception as error:
            raise InputError(f"the model's networks do not load: {error}") from None


@cache
def load_default_weights() -> MergerWeights:
    """Return the weights in the package. They are read once per process."""
    return MergerWeights.from_file(DEFAULT_WEIGHTS_PATH)
