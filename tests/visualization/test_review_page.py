"""The page as a review tool, in headless Chromium: findings, links, search, clicks, keys and a phone's screen."""

from itertools import combinations

import numpy as np
import pytest
from PIL import ImageColor
from review.scenes import build_element, build_lane, build_ring
from visualization.browser import (
    UTM_ORIGIN_M,
    find_pixel,
    is_drawn_at,
    read_details,
    read_details_at,
    read_shown_position_m,
)

import laneweave as lw
from laneweave import AttributeSpan, Drive, Element, Frame, Map, MapElement, Pose
from laneweave.georeferencing.maps import transform_map
from laneweave.visualization import scene


def move_to_utm(map_):
    return transform_map(map_, lambda points_m: points_m + UTM_ORIGIN_M)


@pytest.fixture
def open_review(open_page):
    """Return a function that opens a road of two linked lanes, with a crossing, a sign and two weak lines."""
    elements = [
        build_element(
            (-50, 5), (50, 5), id=1, attributes={"mark": "solid"}, spans=[AttributeSpan(0, 50, {"mark": "dashed"})]
        ),
        build_ring(20, -6, 26, 4, id=2),
        build_element((-40, 15), (-30, 15), "boundary", 0.2, frames=2, id=3),
        build_element((30, -15), (40, -15), score=0.5, frames=5, id=2**60 + 1),
        MapElement("stop_sign", [(0, -10)], id="sign"),
    ]
    lanes = [
        build_lane((-50, 0), (0, 0), id=1, successors=(1,), driven_successors=(), traffic_sign_ids=("sign",)),
        build_lane((0, 0), (50, 0), id="next", confidence=0.9),
    ]
    map_ = move_to_utm(Map(elements, lanes=lanes))
    detections = [Element("divider", [(0, -3), (50, -3)]), Element("stop_sign", [(-20, -10)])]
    drive = Drive.from_frames([Frame(Pose.from_xy_yaw(*UTM_ORIGIN_M, 0), detections)])
    return lambda **options: open_page(map_, drives=drive, validation=lw.validate(map_), **options)


def test_page_steps_through_findings_and_reveals_hidden_ones(open_review):
    page = open_review()
    page.fill("#score", "0.9")
    page.keyboard.press("n")
    assert (page.inner_text("#finding-count"), read_details(page)["id"]) == ("1 of 2", "3")
    assert read_shown_position_m(page) - UTM_ORIGIN_M == pytest.approx((-35, 15), abs=0.1)
    assert page.input_value("#score") == "0"
    page.dispatch_event("#next", "click")
    assert "doubtful element" in page.inner_text("#finding-text")
    assert read_details(page)["id"] == str(2**60 + 1)
    page.keyboard.press("p")
    assert page.inner_text("#finding-count") == "1 of 2"


def test_page_finds_ids_and_follows_lane_links(open_review):
    page = open_review()

    def search_id(text):
        page.keyboard.press("/")
        page.keyboard.insert_text(text)
        page.keyboard.press("Enter")
        return page.text_content("#search-status")

    assert (search_id("1"), read_details(page)["category"]) == ("Also: lane 1", "divider")
    assert (search_id("lane 1"), read_details(page)["leads to"]) == ("", "next (inferred)")
    page.dispatch_event("#details .link", "click")
    assert read_details(page).items() >= {"lane": "next", "comes from": "1", "confidence": "0.90"}.items()
    assert read_shown_position_m(page) - UTM_ORIGIN_M == pytest.approx((25, 0), abs=0.1)
    page.keyboard.press("b")
    assert read_details(page)["traffic sign"] == "sign"
    page.keyboard.press("f")
    assert read_details(page)["lane"] == "next"
    assert search_id("99") == "No element or lane has the id 99"


def test_page_draws_points_and_dashes_and_selects_the_inside_of_a_crossing(open_review):
    page = open_review()
    assert [is_drawn_at(page, x_m, 5) for x_m in (-10, -8, 10, 12)] == [True, False, True, True]
    assert is_drawn_at(page, 0, -10)
    assert read_details_at(page, -20, -10).items() >= {"category": "stop_sign", "frame": "1"}.items()
    # A detection and a lane run through the crossing, and a second click reaches them.
    assert [read_details_at(page, 23, y_m)["id"] for y_m in (-3, 0)] == ["2", "2"]
    assert read_details_at(page, 23, 0)["lane"] == "next"


def test_controls_keep_the_keys_and_the_filters_consistent(open_review):
    page = open_review()
    page.get_by_label("boundary").uncheck()
    page.click("#score")
    before_m = read_shown_position_m(page)
    page.keyboard.press("ArrowRight")
    assert read_shown_position_m(page)[0] > before_m[0] + 5
    assert page.input_value("#score") == "0.5"
    page.click("#fit")
    assert page.input_value("#score") == "0"
    assert is_drawn_at(page, -32, 15)
    page.get_by_label("boundary").uncheck()
    page.goto("about:blank")
    page.go_back()
    assert is_drawn_at(page, -32, 15) == page.get_by_label("boundary").is_checked()


def test_diff_page_selects_the_nearest_change_and_shows_its_score_and_old_position(open_page, tmp_path):
    old = [build_element((-50, 0), (50, 0), id=1, score=0.4), build_element((-50, 20), (50, 20), id=2)]
    new = [build_element((-50, 0.6), (50, 0.6), "boundary", id=3), build_element((-50, 22), (50, 22), id=2)]
    lw.diff(move_to_utm(Map(old)), move_to_utm(Map(new)), tmp_path / "out.html", unconfirmed=True)
    page = open_page()
    for y_m, title, score in ((0, "Removed", "0.40"), (0.6, "Added", "0.95"), (20, "Old position", "0.95")):
        assert (read_details_at(page, 5, y_m)["score"], page.inner_text("#details-title")) == (score, title)
    assert read_details_at(page, 5, 22)["old position"].endswith(f", {UTM_ORIGIN_M[1] + 20:.1f}")
    page.fill("#score", "0.5")
    assert not is_drawn_at(page, 5, -0.2)


def test_colors_that_appear_together_are_distinct():
    colors = [
        scene.SELECTION_COLOR,
        scene.DRIVEN_LANE_COLOR,
        scene.INFERRED_LANE_COLOR,
        *scene.COLORS_BY_CHANGE.values(),
    ]
    for first, second in combinations(colors, 2):
        assert np.linalg.norm(np.subtract(ImageColor.getrgb(first), ImageColor.getrgb(second))) > 100, (first, second)


def test_phone_screen_keeps_the_map_visible_and_lanes_wide(open_review):
    page = open_review(is_phone=True)
    left, top = find_pixel(page, 10, 0)
    page.wait_for_selector("#map[aria-busy=false]")
    script = (
        "(map, [x, y]) => map.getContext('2d').getImageData(x * 3, y * 3 - 6, 1, 13).data.filter((_, i) => i % 4 == 3)"
    )
    assert sum(page.eval_on_selector("#map", f"(...args) => [...({script})(...args)]", [left, top])) > 4 * 255
    page.mouse.move(20, 300)
    page.touchscreen.tap(left, top)
    assert read_details(page)["lane"] == "next"
    assert read_shown_position_m(page) - UTM_ORIGIN_M == pytest.approx((10, 0), abs=0.5)
    for min_free_px in (280, 80):
        controls, footer, review = (
            page.locator(selector).bounding_box() for selector in ("#controls", "footer", "#review")
        )
        assert (
            controls["y"] + controls["height"] + min_free_px
            < footer["y"]
            < footer["y"] + footer["height"]
            <= review["y"]
        )
        assert review["y"] + review["height"] <= 640
        page.dispatch_event("summary", "click")
