"""Value noise over 2D position and time. It is computed by hashing, so its cost is independent of the town's size."""

import zlib
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from laneweave.geometry.complex_plane import Complexes
from laneweave.geometry.jit import compile_kernel, inline_kernel
from laneweave.model.arrays import Floats

# The mean and standard deviation of the sum of four random bytes, which is approximately normal.
_BYTE_SUM_MEAN = 510.0
_BYTE_SUM_STD = 147.8


@dataclass(frozen=True)
class Noise:
    """Independent smooth random fields, one per name and integer key, with mean 0 and variance 1 everywhere.

    Values are weakly correlated one unit apart in position or time, and independent two units apart. A field's name is
    part of its seed, so renaming a field changes every simulation.
    """

    seed: int

    @classmethod
    def from_rng(cls, rng: np.random.Generator) -> Self:
        """Draw the seed from ``rng``."""
        return cls(int(rng.integers(1 << 62)))

    def sample_complex(
        self, name: str, key: ArrayLike = 0, position: ArrayLike = 0j, time: ArrayLike = 0.0
    ) -> Complexes:
        """Return two independent values as one complex number. ``key``, ``position`` and ``time`` broadcast."""
        seeds = np.asarray(key, np.int64) + (zlib.crc32(f"{self.seed} {name}".encode()) << 30)
        arrays = np.broadcast_arrays(seeds, np.asarray(position, np.complex128), np.asarray(time, np.float64))
        return _interpolate_lattice(*(array.flatten() for array in arrays)).reshape(arrays[0].shape)

    def sample_real(self, name: str, key: ArrayLike = 0, position: ArrayLike = 0j, time: ArrayLike = 0.0) -> Floats:
        """Return the real part of ``sample_complex``."""
        return self.sample_complex(name, key, position, time).real


@inline_kernel
def _hash_bits(bits: np.uint64) -> np.uint64:
    """Apply the SplitMix64 finalizer."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@inline_kernel
def _sum_low_bytes(bits: np.uint64) -> float:
    """Return the sum of the four low bytes, minus its mean."""
    pairs = (bits & np.uint64(0x00FF00FF)) + ((bits >> np.uint64(8)) & np.uint64(0x00FF00FF))
    return float(np.int64((pairs + (pairs >> np.uint64(16))) & np.uint64(0xFFFF))) - _BYTE_SUM_MEAN


@inline_kernel
def _locate_cell(coordinate: float, phase: np.uint64) -> tuple[int, float, float]:
    """Return a lattice cell's index and the weights of its lower and upper node, whose squares sum to 1."""
    coordinate += float(np.int64(phase & np.uint64(1023))) / 1024
    cell = np.floor(coordinate)
    fraction = coordinate - cell
    scale = 1.0 / np.sqrt(fraction * fraction + (1 - fraction) * (1 - fraction))
    return int(cell), (1 - fraction) * scale, fraction * scale


@compile_kernel
def _interpolate_lattice(seeds: NDArray[np.int64], positions: Complexes, times: Floats) -> Complexes:
    """Interpolate trilinearly between the hashed values at the corners of each sample's lattice cell."""
    values = np.empty(len(seeds), np.complex128)
    for n in range(len(seeds)):
        seed = _hash_bits(np.uint64(seeds[n]))
        i, west, east = _locate_cell(positions[n].real, seed)
        j, south, north = _locate_cell(positions[n].imag, seed >> np.uint64(10))
        k, before, after = _locate_cell(times[n], seed >> np.uint64(20))
        real = imaginary = 0.0
        for corner in range(8):
            di = corner & 1
            dj = corner >> 1 & 1
            dk = corner >> 2
            lattice_key = np.uint64((i + di) * 73856093 + (j + dj) * 19349663000017 + (k + dk) * 8349279100003)
            bits = _hash_bits(seed + lattice_key)
            weight = (east if di else west) * (north if dj else south) * (after if dk else before)
            real += weight * _sum_low_bytes(bits)
            imaginary += weight * _sum_low_bytes(bits >> np.uint64(32))
        values[n] = complex(real / _BYTE_SUM_STD, imaginary / _BYTE_SUM_STD)
    return values
