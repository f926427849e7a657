"""The page in headless Chromium, operated through its controls and checked by its text and pixels."""

import re

import numpy as np
import pytest
from pyproj import Transformer
from visualization.browser import UTM_ORIGIN_M, find_pixel, is_drawn_at, read_details_at, read_position_m

from laneweave import Overlay, read_drives
from laneweave.model import Map, MapElement, MapLane, Reference, Side


@pytest.fixture
def page(open_page, build_street):
    street = build_street(UTM_ORIGIN_M)
    return open_page(street.map_, drives=[street.drive], truth=street.truth)


def test_page_draws_each_layer_until_its_checkbox_is_cleared(page):
    assert not is_drawn_at(page, 5, 5)
    for label, y_m in (("boundary", 20), ("Merged map", -20), ("Detections", 10), ("Truth", -10), ("Trajectories", 0)):
        assert is_drawn_at(page, 5, y_m), label
        page.get_by_label(label).uncheck()
        assert not is_drawn_at(page, 5, y_m), label


def test_score_slider_hides_low_scores_but_not_the_truth(page):
    y_by_layer_m = {"boundary": 20, "detections": 10, "truth": -10, "divider": -20}
    for min_score, expected in (
        ("0.3", {"boundary", "detections", "divider", "truth"}),
        ("0.5", {"detections", "divider", "truth"}),
        ("0.7", {"divider", "truth"}),
        ("1", {"truth"}),
    ):
        page.fill("#score", min_score)
        assert {layer for layer, y_m in y_by_layer_m.items() if is_drawn_at(page, 5, y_m)} == expected, min_score
    assert not read_details_at(page, 5, -20)


def test_click_shows_line_details(page):
    assert read_details_at(page, -5, -20) == {
        "category": "divider",
        "score": "0.90",
        "length": "100.0 m",
        "id": str(2**60 + 1),
        "frames": "12",
        "uncertainty": "0.07 m",
        "mark": "town",
    }
    assert read_details_at(page, 5, 10).items() >= {"drive": "drive town", "frame": "2", "score": "0.60"}.items()
    assert read_details_at(page, 5, 0) == {"drive": "drive town", "frames": "2", "length": "50.0 m"}
    assert not read_details_at(page, 5, 5)


def test_pan_and_zoom_preserve_the_position_under_the_pointer(page):
    assert read_position_m(page, *find_pixel(page, 5, 10)) == pytest.approx(UTM_ORIGIN_M + np.array([5, 10]), abs=0.02)
    initial_m = read_position_m(page, 600, 300)
    page.mouse.down()
    page.mouse.move(700, 380, steps=3)
    page.mouse.up()
    assert read_position_m(page, 700, 380) == pytest.approx(initial_m, abs=0.011)
    page.mouse.wheel(0, -1000)
    page.wait_for_function("() => document.getElementById('scale').textContent === '2 m'")
    assert read_position_m(page, 700, 380) == pytest.approx(initial_m, abs=0.011)
    page.keyboard.press("0")
    assert read_position_m(page, 600, 300) == pytest.approx(initial_m, abs=0.011)


def test_page_resolves_lines_10_cm_apart_at_utm_coordinates(open_page):
    lines = [MapElement("divider", UTM_ORIGIN_M + np.array([[-900, y_m], [900, y_m]])) for y_m in (0.0, 0.1)]
    page = open_page(Map(lines), area_m=(*(UTM_ORIGIN_M - 1), *(UTM_ORIGIN_M + 1)))
    assert [is_drawn_at(page, 0, y_m) for y_m in (0.0, 0.05, 0.1)] == [True, False, True]


def test_page_escapes_markup_in_names(open_page, build_street):
    name = "</script></title><!--<script><img src=x> \"q\" 'q' $scene & 路"
    map_, drive, _ = build_street(UTM_ORIGIN_M, name)
    custom_element = MapElement(name, UTM_ORIGIN_M + np.array([[0, 15], [9, 15]]))
    page = open_page(Map([*map_.elements, custom_element], name), drives=drive)
    assert page.title() == page.text_content("summary") == name
    assert read_details_at(page, 5, -20)["mark"] == read_details_at(page, 5, 15)["category"] == name
    assert read_details_at(page, 5, 0)["drive"] == f"drive {name}"
    assert page.locator("img").count() == 0


def test_page_renders_an_empty_map(open_page):
    assert open_page(Map([])).wait_for_selector("#map[aria-busy=false]").is_visible()


def test_page_renders_real_drives(open_page, shared):
    drives = read_drives(shared / "data/real-drives/drives/scene-010*.jsonl")
    page = open_page(None, drives=drives, truth=shared / "data/real-drives/truth/scene-0103.json")
    page.wait_for_selector("#map[aria-busy=false]")
    assert f"{sum(len(drive.lines) for drive in drives):,}" in page.inner_text("#layers")
    script = "(map) => map.getContext('2d').getImageData(0, 0, 1200, 700).data.filter(Boolean).length"
    assert page.locator("#map").evaluate(script) > 20_000


def test_page_shows_the_latitude_and_longitude_of_the_pointer(open_page):
    line = MapElement("divider", UTM_ORIGIN_M + np.array([[-20_000, -9000], [20_000, 9000]]))
    page = open_page(Map([line], reference=Reference("EPSG:32632")))
    for pixel in ((300, 50), (777, 333), (1190, 600)):
        expected = Transformer.from_crs(32632, 4326).transform(*read_position_m(page, *pixel))
        displayed = re.fullmatch(r"lat (\S+), lon (\S+)", page.inner_text("#degrees")).groups()
        assert tuple(map(float, displayed)) == pytest.approx(expected, abs=2e-7)


def test_page_shows_lane_direction_and_details(open_page):
    def build_line_m(y_m):
        return UTM_ORIGIN_M + np.array([[-4, y_m], [4, y_m]])

    left = Side(build_line_m(2), "divider", "solid")
    lane = MapLane(build_line_m(0), left=left, right=Side(build_line_m(-2)), drives=3)
    page = open_page(Map([], lanes=[lane]), area_m=(*(UTM_ORIGIN_M - 40), *(UTM_ORIGIN_M + 40)))
    # One arrowhead, with its apex at the midpoint and its sides toward negative x.
    assert [is_drawn_at(page, x_m, 0.65) for x_m in (-0.9, 0.9)] == [True, False]
    assert read_details_at(page, 2, 0).items() >= {"drives": "3", "left": "solid divider", "right": "virtual"}.items()
    assert page.inner_text("#degrees") == ""
    page.get_by_label("Driven lanes").uncheck()
    assert not is_drawn_at(page, 2, 0)


def test_overlay_has_a_checkbox_and_details(open_page, build_street):
    added = MapElement("divider", UTM_ORIGIN_M + np.array([[-50, 5], [50, 5]]), attributes={"moved": "0.8 m"})
    page = open_page(build_street(UTM_ORIGIN_M).map_, overlays=[Overlay("<i>Added", "#00ff00", [added])])
    assert read_details_at(page, 5, 5)["moved"] == "0.8 m"
    assert page.text_content("#details h2") == "<i>Added"
    page.get_by_label("<i>Added").uncheck()
    assert not is_drawn_at(page, 5, 5)


def test_map_repr_html_embeds_the_page(browser, build_street):
    page = browser.new_page(offline=True)
    page.set_content(build_street(name='"><b>town').map_._repr_html_())
    iframe = page.frame_locator("iframe")
    iframe.locator("#map[aria-busy=false]").wait_for()
    assert iframe.locator("summary").text_content() == '"><b>town'
    page.close()


def test_orthophoto_is_drawn_in_position_and_can_be_hidden(open_page, write_marker_orthophoto):
    line = MapElement("divider", UTM_ORIGIN_M + np.array([[0, 20], [50, 50]]))
    path = write_marker_orthophoto("town", Reference("EPSG:32632", tuple(UTM_ORIGIN_M.tolist())))
    page = open_page(Map([line], "town", reference=Reference("EPSG:32632")), orthophoto=path)
    checkbox = page.get_by_label("Orthophoto")
    checkbox.wait_for()
    assert [is_drawn_at(page, x_m, y_m) for x_m, y_m in [(23.5, 41.5), (22.5, 41.5), (23.5, 42.5)]] == [
        True,
        False,
        False,
    ]
    checkbox.uncheck()
    assert not is_drawn_at(page, 23.5, 41.5)
