import ast
import re
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[1]


def iterate_definitions(body):
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        if isinstance(node, ast.ClassDef):
            yield from (f"{node.name}.{name}" for name in iterate_definitions(node.body))
        if isinstance(node, ast.Assign | ast.AnnAssign):
            yield from map(ast.unparse, getattr(node, "targets", None) or [node.target])


@cache
def list_definitions(path):
    return set(iterate_definitions(ast.parse(path.read_text()).body))


def test_referenced_files_functions_and_tests_exist():
    """In a cell, a name belongs to the last file before it."""
    rows = re.findall(r"^\|[^|]*\|([^|]*)\|([^|]*)\|[^|]*\|$", (ROOT / "docs/papers.md").read_text(), re.M)
    references = []
    for row in rows:
        for directory, cell in zip(("src/laneweave", "tests"), row, strict=True):
            path = None
            for name in re.findall(r"`([^`]+)`", cell):
                path = ROOT / directory / name if name.endswith(".py") else path
                references.append((path, name))
    assert len(references) > 200
    assert [
        name
        for path, name in references
        if not (path.is_file() if name.endswith(".py") else name in list_definitions(path))
    ] == []
