"""Checks for optional dependencies."""

from importlib.util import find_spec

from laneweave.runtime.errors import InputError


class MissingExtraError(InputError, ImportError):
    """Also an ``ImportError``, which is what a program catches around an optional import."""


def require_extra(extra: str, feature: str, *modules: str) -> None:
    """Raise ``MissingExtraError``, naming ``feature`` and the ``extra`` to install, unless all ``modules`` exist."""
    if missing := [name for name in modules if find_spec(name) is None]:
        raise MissingExtraError(
            f"{feature} needs {', '.join(missing)}: run pip install '.[{extra}]' in a clone of laneweave"
        )
