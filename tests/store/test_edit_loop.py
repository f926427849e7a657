"""The whole loop: export a store, make one edit of each kind through GDAL, add drives, and export to Lanelet2."""

import json

import geopandas
import numpy as np
import pandas
import pyogrio
import pytest
import shapely
from editing.scenes import find_lanes_at, is_reachable

import laneweave as lw
from laneweave.editing.lane_geometry import build_connector
from laneweave.geometry.polyline import resample_by_count
from laneweave.georeferencing.projection import to_degrees

MIN_EDIT_SPACING_M = 12.0


class GeoPackageEditor:
    """Edits the layers of an export, each time at a feature that is away from the earlier edits."""

    def __init__(self, path, later_positions_m):
        self.map_ = lw.read_map(path)
        self.layers = {name: pyogrio.read_dataframe(path, layer=name) for name, _ in pyogrio.list_layers(path)}
        self._later_positions = shapely.multipoints(later_positions_m)
        self._edited_by_type = {lw.MapElement: [], lw.MapLane: []}

    def select_feature(self, features, is_suitable):
        """Return the suitable feature that the later drives come closest to, so that its edit is put to the test."""
        lines = {f: shapely.LineString(getattr(f, "points", getattr(f, "centerline_m", None))) for f in features}
        for feature in sorted(lines, key=lambda feature: lines[feature].centroid.distance(self._later_positions)):
            edited = self._edited_by_type[type(feature)]
            is_free = not shapely.dwithin(lines[feature], edited, MIN_EDIT_SPACING_M).any()
            if is_free and 12 < lines[feature].length < 120 and is_suitable(feature):
                edited.append(lines[feature])
                return feature
        raise AssertionError("the map has too few suitable features")

    def select_divider(self):
        return self.select_feature([e for e in self.map_.elements if e.category == "divider"], lambda _: True)

    def select_lane(self, is_suitable=lambda _: True):
        return self.select_feature([lane for lane in self.map_.lanes if not lane.in_junction], is_suitable)

    def build_geometry(self, line_m):
        return shapely.LineString(to_degrees(line_m, self.map_.reference))

    def set_value(self, feature, column, value):
        layer, key = ("lanes", "lane_id") if isinstance(feature, lw.MapLane) else ("elements", "element_id")
        self.layers[layer].loc[self.layers[layer][key] == feature.id, column] = value

    def delete_rows(self, layer, key, value):
        self.layers[layer] = self.layers[layer][self.layers[layer][key] != value]

    def add_row(self, layer, line_m, **values):
        row = geopandas.GeoDataFrame([values], geometry=[self.build_geometry(line_m)], crs=self.layers[layer].crs)
        self.layers[layer] = pandas.concat([self.layers[layer], row], ignore_index=True)

    def save_layers(self, path):
        for name, layer in self.layers.items():
            pyogrio.write_dataframe(layer, path, layer=name)


def get_middle(line_m, fraction=0.5):
    """Return a position on a line, and the direction there."""
    points_m = resample_by_count(line_m[:, :2], 101)
    index = round(100 * fraction)
    return points_m[index], points_m[index + 1] - points_m[index - 1]


def shift_left(line_m, offset_m):
    _, direction = get_middle(line_m)
    return line_m + np.append(offset_m * direction[::-1] * (-1, 1) / np.hypot(*direction), 0)[: line_m.shape[1]]


def list_dividers_at(map_, line_m):
    point = shapely.Point(get_middle(line_m)[0])
    return [e for e in map_.elements if e.category == "divider" and point.dwithin(shapely.LineString(e.points), 0.7)]


def list_lanes_at(map_, line_m, fraction=0.5):
    return find_lanes_at(map_, *get_middle(line_m, fraction), max_distance_m=1.3)


def has_link(map_, first, second):
    sources = list_lanes_at(map_, first.centerline_m, 0.8)
    # A rebuilt lane ends a metre or two from where it did, so the end of a short successor is the safest probe.
    fraction = 0.6 if shapely.LineString(second.centerline_m).length > 8 else 0.95
    return is_reachable(map_, sources, list_lanes_at(map_, second.centerline_m, fraction), max_links=5)


def edit_elements(editor):
    """Make the edits, and return a function that checks them in a map."""
    deleted, moved, retagged = (editor.select_divider() for _ in range(3))
    moved_m = shift_left(moved.points, 1.0)
    stop_line_m = np.array([moved.points[0], shift_left(moved.points, 3.0)[0]])
    editor.delete_rows("elements", "element_id", deleted.id)
    editor.set_value(moved, "geometry", editor.build_geometry(moved_m))
    editor.set_value(retagged, "attributes", '{"mark": "double_solid"}')
    editor.set_value(retagged, "reviewed_by", "ann")
    editor.add_row("elements", stop_line_m, category="stop_line")

    def check_elements(map_):
        assert list_dividers_at(map_, deleted.points) == list_dividers_at(map_, moved.points) == []
        (element,) = list_dividers_at(map_, moved_m)
        assert element.id == moved.id
        np.testing.assert_allclose(element.points, moved_m, atol=0.01)
        (element,) = list_dividers_at(map_, retagged.points)
        assert (element.attributes["mark"], element.attributes["reviewed_by"]) == ("double_solid", "ann")
        (element,) = (element for element in map_.elements if element.id < 0 and element.category == "stop_line")
        np.testing.assert_allclose(element.points, stop_line_m, atol=0.01)

    return check_elements


def edit_links(editor):
    lanes = editor.map_.lanes

    def find_new_target(source):
        def is_near(target):
            return 8 < np.hypot(*(target.centerline_m[0] - source.centerline_m[-1])[:2]) < 30 and not target.in_junction

        targets = (lane for lane in lanes if is_near(lane) and build_connector(source, lane))
        return next((lane for lane in targets if not has_link(editor.map_, source, lane)), None)

    linked = editor.select_lane(find_new_target)
    target = find_new_target(linked)
    editor.set_value(linked, "successors", json.dumps([*(lanes[i].id for i in linked.successors), target.id]))

    def has_one_driven_successor(lane):
        """The successor must be long enough that a probe on it cannot also hit ``lane``."""
        if len(lane.successors) != 1:
            return False
        successor = lanes[lane.successors[0]]
        return successor.drives and shapely.LineString(successor.centerline_m).length > 4

    unlinked = editor.select_lane(has_one_driven_successor)
    editor.set_value(unlinked, "successors", "[]")

    def check_links(map_):
        assert has_link(map_, linked, target)
        assert not has_link(map_, unlinked, lanes[unlinked.successors[0]])

    return check_links


def edit_lanes(editor):
    deleted, moved, reversed_lane, retagged = (editor.select_lane() for _ in range(4))
    for layer in ("lanes", "lane_sides"):
        editor.delete_rows(layer, "lane_id", deleted.id)
    moved_m = shift_left(moved.centerline_m, 0.6)
    editor.set_value(moved, "geometry", editor.build_geometry(moved_m))
    editor.set_value(reversed_lane, "geometry", editor.build_geometry(reversed_lane.centerline_m[::-1]))
    editor.set_value(retagged, "speed_limit_kmh", 17.0)
    added_m = shift_left(retagged.centerline_m[[0, -1]], 900.0)
    editor.add_row("lanes", added_m, kind="lane", lane_id=777_777)
    for kind, offset_m in (("left_side", 1.5), ("right_side", -1.5)):
        editor.add_row("lane_sides", shift_left(added_m, offset_m), kind=kind, category="virtual", lane_id=777_777)

    def check_lanes(map_):
        assert list_lanes_at(map_, deleted.centerline_m) == list_lanes_at(map_, reversed_lane.centerline_m) == []
        assert len(list_lanes_at(map_, reversed_lane.centerline_m[::-1])) == len(list_lanes_at(map_, added_m)) == 1
        (index,) = find_lanes_at(map_, *get_middle(moved_m), max_distance_m=0.2)
        assert map_.lanes[index].id == moved.id
        assert 17 in [map_.lanes[index].speed_limit_kmh for index in list_lanes_at(map_, retagged.centerline_m)]

    return check_lanes


def run_edit_loop(first_drives, later_drives, directory, **options):
    store = lw.MapStore(directory / "store")
    store.add(first_drives, **options)
    store.export(directory / "export.gpkg", lanes=True)
    later_positions_m = np.vstack([drive.site_from_ego[:, :2, 3] for drive in later_drives])
    editor = GeoPackageEditor(directory / "export.gpkg", later_positions_m)
    checks = [make_edits(editor) for make_edits in (edit_elements, edit_links, edit_lanes)]
    editor.save_layers(directory / "edited.gpkg")

    edits = store.apply_edits(directory / "edited.gpkg").edits
    kinds = ("deleted", "moved", "added", "retagged")
    expected = [(target, kind) for target in ("element", "lane") for kind in kinds]
    expected += [("lane", "reversed"), ("link", "deleted"), ("link", "added")]
    assert sorted((edit.target, edit.kind) for edit in edits) == sorted(expected)

    store.add(later_drives)
    store.realign()
    summary = store.apply_edits(directory / "edited.gpkg")  # The file is now older than the map.
    assert (summary.edits, summary.repeated) == ((), len(expected))
    store.export(directory / "map.osm")
    result = lw.read_map(directory / "map.osm")
    assert result.length_m > editor.map_.length_m
    for check in checks:
        check(result)
    assert store.apply_edits(directory / "map.osm").edits == ()


def test_edits_outlast_later_simulated_drives(drives, tmp_path):
    run_edit_loop(drives[:4], drives[4:6], tmp_path, origin=(48, 11), engine="geometric")


@pytest.mark.filterwarnings("error::RuntimeWarning:laneweave")
def test_edits_outlast_the_other_half_of_boston(shared, tmp_path):
    drives = [d for d in lw.read_drives(shared / "data/real-drives/drives") if d.site == "boston-seaport"]
    run_edit_loop(drives[::2], drives[1::2], tmp_path)
