"""A file that holds only a part of an export: a grid of 4 by 4 blocks, with long curbs and short dividers."""

from dataclasses import replace
from itertools import product

import pytest
import shapely
from editing.scenes import find_edits

import laneweave as lw


def build_grid():
    lines = [
        ("boundary", [(0, y_m + offset_m), (400, y_m + offset_m)])
        for y_m, offset_m in product(range(0, 401, 100), (-7, 7))
    ]
    for x_m, y_m in product(range(0, 400, 100), range(0, 401, 100)):
        lines += [("divider", [(x_m + 20, y_m), (x_m + 80, y_m)]), ("divider", [(y_m, x_m + 20), (y_m, x_m + 80)])]
    return lw.Map([lw.MapElement(category, points, id=index) for index, (category, points) in enumerate(lines)])


GRID = build_grid()
BOX = shapely.box(50, 50, 350, 350)
INNER_ID = next(element.id for element in GRID.elements if element.points.tolist() == [[120, 200], [180, 200]])
CROPS = {
    "intersecting": lambda line: line if line.intersects(BOX) else None,
    "contained": lambda line: line if line.within(BOX) else None,
    "clipped": lambda line: line.intersection(BOX) or None,
    "by first point": lambda line: line if line.coords[0][0] < 250 else None,
    "two areas": lambda line: line if not 150 < line.centroid.y < 250 and line.centroid.x < 300 else None,
}


def crop_grid(crop, deleted_id=None):
    lines = [(element, crop(shapely.LineString(element.points))) for element in GRID.elements]
    return lw.Map([replace(e, points=line.coords) for e, line in lines if line and e.id != deleted_id])


@pytest.mark.parametrize("name", CROPS)
def test_cropped_file_has_no_edits(name):
    assert find_edits(GRID, crop_grid(CROPS[name])) == []


@pytest.mark.parametrize("name", ["intersecting", "clipped"])
def test_deletion_inside_a_cropped_file_is_found(name):
    edits = find_edits(GRID, crop_grid(CROPS[name], INNER_ID))
    assert [edit.description for edit in edits] == [f"deleted divider {INNER_ID}"]


def test_missing_category_is_deleted_only_in_a_whole_file():
    curbs = lw.Map(GRID.elements[:10])
    assert find_edits(GRID, curbs) == []
    assert len(find_edits(GRID, curbs, is_whole=True)) == 40


def test_any_single_deletion_is_found():
    for element in GRID.elements[::3]:
        (edit,) = find_edits(GRID, lw.Map([other for other in GRID.elements if other is not element]))
        assert edit.before[0].id == element.id


def test_filtered_file_has_only_its_other_edits():
    selected = [element for element in GRID.elements if element.id % 3 or element.category == "boundary"]
    filtered = lw.Map([*selected[:-1], replace(selected[-1], attributes={"mark": "solid"})])
    assert [edit.kind for edit in find_edits(GRID, filtered)] == ["retagged"]
    assert [edit.kind for edit in find_edits(GRID, filtered, is_whole=True)] == ["deleted"] * 13 + ["retagged"]


def test_file_clipped_to_narrow_strips_has_no_edits():
    gaps = shapely.union_all([shapely.box(x_m + 45, -50, x_m + 55, 450) for x_m in range(0, 400, 100)])
    lines = [(element, shapely.LineString(element.points) - gaps) for element in GRID.elements]
    parts = [replace(element, points=part.coords) for element, line in lines for part in shapely.get_parts(line)]
    assert find_edits(GRID, lw.Map(parts)) == []
