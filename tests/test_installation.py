"""Public names, missing extras, and the settings that the package passes to its libraries."""

import inspect
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import laneweave as lw


@pytest.mark.parametrize("name", lw._REQUIRED_EXTRAS)
def test_missing_dependency_error_names_extra_that_provides_it(monkeypatch, name):
    monkeypatch.delitem(vars(lw), name, raising=False)  # An earlier access has cached the function.
    extra, _, *modules = lw._REQUIRED_EXTRAS[name]
    monkeypatch.setitem(sys.modules, modules[0], None)
    with pytest.raises(ImportError, match=rf"needs {modules[0]}: run pip install '\.\[{extra}\]'") as raised:
        getattr(lw, name)
    assert isinstance(raised.value, lw.InputError)
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    distributions = {"opencv-python-headless" if module == "cv2" else module.replace("_", "-") for module in modules}
    assert distributions <= {requirement.partition(">=")[0] for requirement in project["optional-dependencies"][extra]}


def test_import_disables_onnx_runtime_telemetry_before_it_loads(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    code = "import os, sys, laneweave; print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1 False\n"


@pytest.mark.parametrize("name", sorted(set(lw._public_names) - {"FindingKind", "InputError"}))
def test_public_signature_has_resolvable_annotations(name):
    """An annotation that is imported only under ``TYPE_CHECKING`` raises ``NameError`` here, as in a notebook."""
    parameters = inspect.signature(getattr(lw, name)).parameters
    assert parameters
    assert [key for key, parameter in parameters.items() if parameter.annotation is parameter.empty] == []
