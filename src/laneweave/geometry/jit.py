"""Decorators that compile functions with numba."""

import ast
import hashlib
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, cast

import numba
import numpy as np
from numpy.typing import NDArray

Records = NDArray[Any]
"""A structured array. Kernels read its fields as attributes."""
Record = Any
as_int64 = cast(Callable[[int], int], np.int64)
"""Wraps a counter's initial value. numba specializes every callee for a literal, which would compile each twice."""
UNCACHED_KERNELS: set[str] = set()
"""The names of the kernels for which numba found no writable cache directory."""


class _ModuleSource(NamedTuple):
    digest: bytes
    imports: frozenset[str]


def compile_kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile ``function`` on first use, and cache the machine code on disk if a directory is writable."""
    # numba keys its cache by this name and invalidates it only when the kernel's own file changes. Without the digest,
    # it would keep stale functions and constants from imported modules after an upgrade.
    function.__qualname__ += f"_{_hash_dependencies(function.__module__)}"
    kernel = numba.njit(nogil=True, error_model="numpy")(function)
    try:
        if not numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
            kernel.enable_caching()
    except RuntimeError:
        UNCACHED_KERNELS.add(function.__qualname__)
    return cast(F, kernel)


def inline_kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile a function that only kernels call, and that neither allocates nor returns an array.

    It compiles faster without a Python entry point, and runs much faster inlined and without reference counting.
    """
    options: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False, "forceinline": True}
    return cast(F, numba.njit(error_model="numpy", **options)(function))


def _hash_dependencies(module_name: str) -> str:
    """Return a digest of a module's source and that of all laneweave modules that it imports transitively."""
    digest = hashlib.sha256()
    module_names = [module_name]
    for name in module_names:
        source = _read_module_source(name)
        digest.update(source.digest)
        module_names += sorted(source.imports.difference(module_names))
    return digest.hexdigest()[:8]


@cache
def _read_module_source(module_name: str) -> _ModuleSource:
    """Hash an imported module's file, and list the laneweave modules that it imports at module level."""
    source = Path(sys.modules[module_name].__file__ or "").read_text("utf-8")
    # Imports precede the first definition, which follows two blank lines. Parsing the rest would slow every start.
    header = source.partition("\n\n\n")[0]
    names: set[str] = set()
    for statement in ast.parse(header).body:
        match statement:
            case ast.Import(names=aliases):
                names.update(alias.name for alias in aliases)
            case ast.ImportFrom(module=str(parent), names=aliases):
                names.update([parent], (f"{parent}.{alias.name}" for alias in aliases))
    imports = frozenset(name for name in names if name.startswith("laneweave.") and name in sys.modules)
    return _ModuleSource(hashlib.sha256(source.encode()).digest(), imports)
