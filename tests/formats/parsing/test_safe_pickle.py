import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from formats.writers import build_frame, write_jsonl, write_pickle

from laneweave.formats.detections.drives import read_drives
from laneweave.formats.parsing import safe_pickle
from laneweave.runtime.errors import InputError

RECONSTRUCT = np.zeros(1).__reduce__()[0]


class PickledCall:
    def __init__(self, *reduce_value):
        self.reduce_value = reduce_value

    def __reduce__(self):
        return self.reduce_value


def load_pickle(content):
    return safe_pickle.SafePickle(Path("x.pkl"), content).value


@pytest.mark.parametrize("protocol", range(6))
def test_plain_data_loads_under_every_protocol(protocol):
    arrays = [np.arange(600, dtype=">f4").reshape(20, 30).T, np.zeros((0, 40)), np.array(["car"]), np.array([True])]
    plain = {"text": "ü." * 300, "big": 2**70, "many": [str(i) for i in range(70_000)], "scalar": np.float32(0.5)}
    loaded_arrays, loaded_plain = load_pickle(pickle.dumps((arrays, plain), protocol))
    assert loaded_plain == plain
    assert [(a.shape, a.tolist()) for a in loaded_arrays] == [(a.shape, a.tolist()) for a in arrays]


def test_numpy_1_module_names_are_accepted():
    content = pickle.dumps(np.arange(3), 2).replace(b"numpy._core", b"numpy.core")
    assert load_pickle(content).tolist() == [0, 1, 2]


@pytest.mark.parametrize("parameter", ["paths", "poses"])
def test_pickled_call_is_rejected_without_running(tmp_path, parameter):
    path = write_pickle(tmp_path / "x.pkl", [PickledCall(os.mkdir, (str(tmp_path / "ran"),))], 4)
    arguments = {"paths": write_jsonl(tmp_path / "a.jsonl", [build_frame()])} | {parameter: path}
    with pytest.raises(InputError, match=r"x\.pkl: .*mkdir, which is not allowed"):
        read_drives(**arguments)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pickle.dumps(np.array([None, 1])), "array of objects"),
        (pickle.dumps(np.zeros(1, "f8,O")), "array of objects"),
        (pickle.dumps(PickledCall(np.ndarray, ((10**12,),))), "corrupt"),
        (pickle.dumps(PickledCall(bytes, (10**12,))), "corrupt"),
        (
            pickle.dumps(PickledCall(RECONSTRUCT, (np.ndarray, (0,), b"b"), (1, (10**12,), np.dtype(float), 0, b""))),
            "corrupt",
        ),
        (b"\x80\x04]r\xff\xff\xff\x01.", "corrupt"),  # A memo index that would allocate 500 MB.
        (b"]p99999999\n.", "corrupt"),
        (b"\x80\x02\x82\x01.", "not allowed"),
        (b"cnumpy\ndtype\n}b.", "corrupt"),  # Would set attributes on a substitute.
        (b"\x80\x05\x96\xff\xff\xff\xff\xff\xff\xff\xff.", "truncated"),
    ],
)
def test_object_arrays_and_invalid_sizes_are_rejected(content, message):
    with pytest.raises(InputError, match=message):
        load_pickle(content)


@pytest.mark.parametrize(
    "key",
    [b")" + b"2\x86" * 100, pickle.dumps(2**61 - 1, 2)[2:-1]],
    ids=["has 2 ** 100 parts", "collides"],
)
def test_non_string_keys_and_set_members_are_skipped(key):
    assert load_pickle(b"\x80\x04}" + key + b"Ns\x8c\x01aK\x07s.") == {"a": 7}
    assert load_pickle(b"\x80\x04((" + key + b"Nd}(" + key + b"Nu\x8f(" + key + b"\x90(" + key + b"\x91l.") == [
        {},
        {},
        set(),
        frozenset(),
    ]


def test_deeply_nested_key_does_not_overflow_the_stack():
    assert load_pickle(b"\x80\x04})" + b"\x85" * 300_000 + b"Ns.") == {}


def test_readonly_buffer_opcode_creates_no_memoryview():
    assert isinstance(
        load_pickle(pickle.dumps(np.arange(3), 2)[:-1] + pickle.READONLY_BUFFER + pickle.STOP), np.ndarray
    )


def test_concatenated_pickles_are_rejected():
    with pytest.raises(InputError, match="several concatenated pickles"):
        load_pickle(pickle.dumps([1]) + pickle.dumps([2]))


def test_fractional_label_is_rejected(tmp_path):
    record = {"vectors": [[0, 0, 5, 0]], "labels": [0.9], "scores": [1]}
    with pytest.raises(InputError, match=r"frame 1: labels must be integers, got 0\.9"):
        read_drives(write_pickle(tmp_path / "x.pkl", [record], 4))


def build_nested_pairs(depth):
    nested = [0.0, 0.0]
    for _ in range(depth):
        nested = [nested, nested]
    return nested


@pytest.mark.parametrize(
    ("build_vector", "message"),
    [(lambda: np.zeros(4000), "expands to over"), (lambda: build_nested_pairs(30), "regular array")],
    ids=["array", "nested lists"],
)
def test_repeated_references_beyond_the_budget_are_rejected(tmp_path, monkeypatch, build_vector, message):
    monkeypatch.setattr(safe_pickle, "_BASE_BUDGET_BYTES", 100_000)
    record = {"vectors": [build_vector()] * 100, "labels": [0] * 100, "scores": [1] * 100}
    with pytest.raises(InputError, match=f"frame 1: .*{message}"):
        read_drives(write_pickle(tmp_path / "x.pkl", [record], 4))
