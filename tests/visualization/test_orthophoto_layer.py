"""An orthophoto under the map in a PNG image. The page is tested in ``test_html.py``."""

import numpy as np
import pytest
from PIL import Image

from laneweave import InputError, Map, MapElement, Reference, reproject, view
from laneweave.formats.geotiff import read_geotiff_tiles

UTM_32 = Reference("EPSG:32632", (700_000.0, 5_400_000.0))
MAP = Map([MapElement("divider", np.array([[5.0, 40.0], [45.0, 40.0]]))], "town", reference=UTM_32)


def find_center_px(mask):
    return np.argwhere(mask).mean(axis=0)


@pytest.mark.parametrize("reference", [UTM_32, Reference("EPSG:32633")], ids=["same frame", "other zone"])
def test_orthophoto_is_drawn_under_map_in_position(tmp_path, write_marker_orthophoto, reference):
    view(reproject(MAP, reference), tmp_path / "a.png", orthophoto=write_marker_orthophoto("town", UTM_32))
    red, green, blue = np.moveaxis(np.asarray(Image.open(tmp_path / "a.png"))[64:-64], 2, 0)
    is_line = (red > 240) & (blue < 80)
    is_marker = (green > 240) & (red < 20)
    assert find_center_px(is_marker) == pytest.approx(find_center_px(is_line), abs=3)
    assert is_line[tuple(np.rint(find_center_px(is_line)).astype(int))]


@pytest.mark.parametrize("name", ["a.png", "a.html"])
def test_view_replaces_only_laneweave_output(tmp_path, write_marker_orthophoto, name):
    for _ in range(2):
        view(MAP, tmp_path / name, orthophoto=write_marker_orthophoto("town", UTM_32), area_m=(0, 38, 200, 42))
    (tmp_path / name).write_text("notes")
    with pytest.raises(InputError, match="would be overwritten"):
        view(MAP, tmp_path / name)


def test_tiles_are_scaled_down_to_pixel_limit(write_marker_orthophoto):
    (tile,) = read_geotiff_tiles(write_marker_orthophoto("town", None), None, None, 0.0, 128**2)
    assert tile.pixels.shape == (128, 128, 4)
    assert tile.pixels[28, 62].tolist() == [0, 255, 0, 255]
    assert tile.corners_m == pytest.approx(np.array([[0, 51.2], [51.2, 51.2], [0, 0]]))


def test_unusable_orthophoto_is_rejected(tmp_path, write_marker_orthophoto):
    path = write_marker_orthophoto("village", None)
    with pytest.raises(InputError, match="is of site 'village', expected 'town'"):
        view(MAP, tmp_path / "a.png", orthophoto=path)
    with pytest.raises(InputError, match="no pixel in the area"):
        view(None, tmp_path / "a.png", orthophoto=path, area_m=(500, 500, 600, 600))
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(InputError, match="cannot read the orthophoto"):
        view(None, tmp_path / "a.png", orthophoto=path)
