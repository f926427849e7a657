"""The limit on the decompressed size of Feather files."""

import numpy as np
import pyarrow
import pytest
from pyarrow import feather

from laneweave import InputError
from laneweave.formats.datasets.argoverse2.logs import read_lidar_points
from laneweave.formats.parsing import feather_columns

LIMIT_BYTES = 1_000_000


@pytest.fixture(autouse=True)
def lower_limit(monkeypatch):
    monkeypatch.setattr(feather_columns, "FEATHER_BYTES", feather_columns.FEATHER_BYTES._replace(maximum=LIMIT_BYTES))


def write_sweep(path, column, compression="zstd"):
    feather.write_feather(pyarrow.table(dict.fromkeys("xyz", column)), path, compression, chunksize=10_000)
    return path


@pytest.mark.parametrize("compression", ["zstd", "lz4", "uncompressed"])
def test_file_below_the_limit_is_read(tmp_path, compression):
    points_m = read_lidar_points(write_sweep(tmp_path / "sweep.feather", np.ones(35_000), compression))
    assert points_m.sum() == 105_000


@pytest.mark.parametrize(
    "column",
    [
        np.ones(45_000),
        pyarrow.nulls(45_000),
        ["a" * LIMIT_BYTES],
        pyarrow.array(["a" * LIMIT_BYTES]).dictionary_encode(),
    ],
    ids=["numbers", "nulls", "text", "dictionary"],
)
def test_file_over_the_limit_is_rejected_before_decompression(tmp_path, monkeypatch, column):
    path = write_sweep(tmp_path / "sweep.feather", column)
    assert path.stat().st_size < LIMIT_BYTES / 100
    monkeypatch.delattr(feather, "read_table")
    with pytest.raises(InputError, match=r"sweep\.feather: over the limit of 1,000,000 bytes"):
        read_lidar_points(path)


def test_truncated_file_is_an_input_error(tmp_path):
    path = write_sweep(tmp_path / "sweep.feather", np.arange(50.0))
    content = path.read_bytes()
    for size in range(0, len(content), 37):
        path.write_bytes(content[:size])
        with pytest.raises(InputError, match=r"sweep\.feather"):
            read_lidar_points(path)
