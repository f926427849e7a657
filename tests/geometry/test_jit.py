"""The on-disk cache of compiled kernels."""

import ast
import importlib.util
import os
import sys
from pathlib import Path

import numba
import pytest

import laneweave as lw
from laneweave.geometry import jit

KERNEL_SOURCE = """
from laneweave.geometry.jit import compile_kernel
{import_statement}


@compile_kernel
def get_width_m():
    return {expression}
"""


@pytest.fixture
def load_kernel(tmp_path, monkeypatch):
    """Load a kernel that reads a constant from another module, as a new process would."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setattr(jit, "UNCACHED_KERNELS", set())

    def load_modules(width_m, import_statement="from laneweave.width import WIDTH_M", expression="WIDTH_M"):
        (tmp_path / "width.py").write_text(f"WIDTH_M = {width_m}")
        if not (tmp_path / "measure.py").exists():  # numba invalidates its cache when this file's mtime changes.
            source = KERNEL_SOURCE.format(import_statement=import_statement, expression=expression)
            (tmp_path / "measure.py").write_text(source)
        jit._read_module_source.cache_clear()
        for name in ("width", "measure"):
            spec = importlib.util.spec_from_file_location(f"laneweave.{name}", tmp_path / f"{name}.py")
            module = importlib.util.module_from_spec(spec)
            monkeypatch.setitem(sys.modules, spec.name, module)
            spec.loader.exec_module(module)
        return module.get_width_m

    return load_modules


@pytest.mark.parametrize(
    ("import_statement", "expression"),
    [
        ("from laneweave.width import WIDTH_M", "WIDTH_M"),
        ("from laneweave import width", "width.WIDTH_M"),
        ("import laneweave.width as width", "width.WIDTH_M"),
    ],
)
def test_cache_is_reused_until_imported_module_changes(load_kernel, import_statement, expression):
    kernels = (load_kernel(width_m, import_statement, expression) for width_m in (3.5, 3.5, 3.0))
    results = [(kernel(), bool(kernel.stats.cache_hits)) for kernel in kernels]
    assert results == [(3.5, False), (3.5, True), (3.0, False)]


def test_kernel_runs_without_writable_cache_directory(load_kernel, tmp_path, monkeypatch):
    (tmp_path / "__pycache__").touch()
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, os.devnull)
    assert load_kernel(3.5)() == 3.5
    assert jit.UNCACHED_KERNELS


def test_module_header_holds_all_top_level_imports():
    """The cache key parses each module only up to its first two blank lines."""

    def count_imports(source):
        return sum(isinstance(statement, ast.Import | ast.ImportFrom) for statement in ast.parse(source).body)

    for path in Path(lw.__file__).parent.rglob("*.py"):
        source = path.read_text("utf-8")
        assert count_imports(source.partition("\n\n\n")[0]) == count_imports(source), path
