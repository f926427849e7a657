"""The PNG image, checked by its pixels, and the selection of what ``view`` shows."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageColor

from laneweave import InputError, Overlay, view, write_drives, write_map
from laneweave.model import Map, MapElement, MapLane, Side
from laneweave.visualization.png import FOOTER_PX, HEADER_PX
from laneweave.visualization.scene import DRIVEN_LANE_COLOR, TEXT_COLOR, TRUTH_COLOR

DIVIDER_COLOR = "#ffb638"
BOUNDARY_COLOR = "#43b9ff"


@pytest.fixture
def render_pixels(tmp_path):
    def render_pixels(map_, **options):
        view(map_, tmp_path / "out.png", **options)
        return np.array(Image.open(tmp_path / "out.png"))

    return render_pixels


def find_pixels(color, pixels):
    """Return the (N, 2) row and column of each pixel that is close to ``color``."""
    return np.argwhere((np.abs(pixels - np.array(ImageColor.getrgb(color))) < 12).all(axis=2))


def test_png_has_y_up_and_matches_its_scale_bar(build_street, render_pixels):
    street = build_street()
    pixels = render_pixels(street.map_, truth=street.truth)
    panel = pixels[HEADER_PX:-FOOTER_PX]
    boundary_rows, _ = find_pixels(BOUNDARY_COLOR, panel).T
    divider_rows, divider_columns = find_pixels(DIVIDER_COLOR, panel).T
    truth_rows, _ = find_pixels(TRUTH_COLOR, panel).T
    px_per_m = np.ptp(divider_columns) / 100
    assert divider_rows.mean() - boundary_rows.mean() == pytest.approx(40 * px_per_m, abs=2)
    assert np.median(truth_rows) - boundary_rows.mean() == pytest.approx(30 * px_per_m, abs=2)
    scale_bar_rows, _ = find_pixels(TEXT_COLOR, pixels[-FOOTER_PX:, 1600:]).T
    assert np.bincount(scale_bar_rows).max() == pytest.approx(10 * px_per_m, abs=3)


def test_png_shows_drives_in_a_panel_above_the_map(build_street, render_pixels):
    street = build_street()
    pixels = render_pixels(street.map_, drives=[street.drive])
    assert len(pixels) == 2 * len(render_pixels(street.map_)) - FOOTER_PX
    boundary_rows, _ = find_pixels(BOUNDARY_COLOR, pixels).T
    assert boundary_rows.min() > (len(pixels) - FOOTER_PX) / 2


def test_png_is_identical_at_utm_coordinates(build_street, render_pixels):
    local_pixels, utm_pixels = (
        render_pixels(street.map_, drives=street.drive, truth=street.truth)
        for street in (build_street(), build_street((512_345.0, 5_412_345.0)))
    )
    assert np.array_equal(local_pixels, utm_pixels)


def test_png_is_cropped_to_area_m(build_street, render_pixels):
    pixels = render_pixels(build_street().map_, area_m=(-10, 15, 10, 25))[:-FOOTER_PX]
    assert len(find_pixels(BOUNDARY_COLOR, pixels)) > 1700
    assert not len(find_pixels(DIVIDER_COLOR, pixels))


@pytest.mark.parametrize("points", [None, [[1, 1]], [[1, 1], [1, 1]], [[0, 0], [0, 9e7]]])
def test_png_renders_empty_degenerate_and_very_large_maps(render_pixels, points):
    assert render_pixels(Map([MapElement("ped_crossing", points)] if points else [])).shape[1] == 1800


def test_png_draws_lanes_and_overlays_in_their_colors(build_street, render_pixels):
    lane = MapLane([[-50, 0], [50, 0]], left=Side([[-50, 2], [50, 2]]), right=Side([[-50, -2], [50, -2]]), drives=1)
    overlay = Overlay("Added", "#ff0000", [MapElement("divider", [[-50, 10], [50, 10]])])
    panel = render_pixels(replace(build_street().map_, lanes=[lane]), overlays=[overlay])[HEADER_PX:-FOOTER_PX]
    colors = (BOUNDARY_COLOR, overlay.color, DRIVEN_LANE_COLOR, DIVIDER_COLOR)
    rows = [np.median(find_pixels(color, panel)[:, 0]) for color in colors]
    assert np.diff(rows) / (rows[-1] - rows[0]) == pytest.approx([0.25, 0.25, 0.5], abs=0.01)


@pytest.fixture
def two_site_options(build_street, tmp_path):
    """Options of the view command for three drives and two truth maps. One of each is of another site."""
    town = build_street()
    village = build_street(name="village")
    write_drives([town.drive, replace(town.drive, name="second"), village.drive], tmp_path / "drives")
    write_map(town.truth, tmp_path / "truth/a.json")
    write_map(village.truth, tmp_path / "truth/b.json")
    return "--drives", tmp_path / "drives", "--truth", tmp_path / "truth", "-o", tmp_path / "out.html"


@pytest.mark.parametrize(("map_name", "dropped_drive_count"), [("town", 1), ("second", 2)])
def test_view_command_drops_inputs_of_other_maps(
    build_street, two_site_options, run, tmp_path, map_name, dropped_drive_count
):
    write_map(build_street().map_, tmp_path / f"{map_name}.json")
    status, _, stderr = run("view", tmp_path / f"{map_name}.json", *two_site_options)
    assert status == 0
    assert f"drives that belong to another map: {dropped_drive_count}\n" in stderr
    assert "truth maps that belong to another map: 1\n" in stderr


def test_view_command_rejects_drives_of_several_sites_without_a_map(two_site_options, run):
    _, _, stderr = run("view", *two_site_options)
    assert "the drives are of 2 sites (town, village)" in stderr


@pytest.mark.parametrize(
    ("map_", "file_name", "options", "message"),
    [
        (Map([]), "out.svg", {}, r"must end in \.html or \.png"),
        (None, "out.png", {}, "nothing to show"),
        (Map([]), "out.png", {"area_m": (5, 0, 0, np.nan)}, "XMIN YMIN XMAX YMAX"),
        (Map([MapElement("divider", [[0, 0], [np.nan, 1]])]), "out.html", {}, "NaN"),
    ],
)
def test_view_rejects_invalid_arguments_and_writes_nothing(tmp_path, map_, file_name, options, message):
    with pytest.raises(InputError, match=message):
        view(map_, tmp_path / file_name, **options)
    assert not list(tmp_path.iterdir())


def test_view_rejects_drives_of_another_site_and_writes_nothing(build_street, tmp_path):
    with pytest.raises(InputError, match="drives are of village"):
        view(build_street().map_, tmp_path / "out.png", drives=build_street(name="village").drive)
    assert not list(tmp_path.iterdir())
