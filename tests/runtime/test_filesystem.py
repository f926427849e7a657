from pathlib import Path
from urllib.parse import unquote

import pytest
from hypothesis import example, given, strategies as st

from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import check_inputs_preserved, encode_file_stem, write_atomically


def test_atomic_write_creates_directory_and_leaves_no_temporary_file(tmp_path):
    for content in (b"old", b"new"):
        write_atomically(tmp_path / "a/b", content)
    assert [(path.name, path.read_bytes()) for path in (tmp_path / "a").iterdir()] == [("b", b"new")]


def test_atomic_write_preserves_old_file_on_full_disk(tmp_path, monkeypatch):
    (tmp_path / "map").write_bytes(b"old")

    def fill_disk(path, content):
        path.write_text("ne")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_disk)
    with pytest.raises(InputError, match=r"cannot write .*map: No space"):
        write_atomically(tmp_path / "map", b"new")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("map", b"old")]


@given(st.text("./\\%2Eaü\0:", min_size=1, max_size=6))
@example("..")
def test_file_stem_has_no_path_syntax_and_is_reversible(name):
    stem = encode_file_stem(name)
    assert not stem.startswith(".")
    assert not set(stem) & set("/\\\0:")
    assert unquote(stem) == name


@pytest.mark.parametrize("create_link", [Path.symlink_to, Path.hardlink_to])
def test_output_that_links_to_input_is_rejected(tmp_path, create_link):
    (tmp_path / "input").touch()
    create_link(tmp_path / "output", tmp_path / "input")
    with pytest.raises(InputError, match="output is an input and would be overwritten"):
        check_inputs_preserved([tmp_path / "input"], [tmp_path / "output"])
