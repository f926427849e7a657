import shutil
from typing import NamedTuple

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from laneweave import view
from laneweave.formats.geotiff import write_geotiff
from laneweave.model import Drive, Element, Frame, Map, MapElement, Pose
from laneweave.model.raster import RasterTile


@pytest.fixture(scope="package")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not path:
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture(scope="package")
def desktop_page(browser):
    """One tab for all tests, since opening one takes longer than most of them."""
    return browser.new_page(viewport={"width": 1200, "height": 700}, offline=True)


@pytest.fixture
def open_page(browser, desktop_page, tmp_path):
    """Return a function that opens ``out.html``, after writing it if it gets the arguments of ``view``.

    Teardown asserts that the page logged no error and made no request.
    """
    path = tmp_path / "out.html"
    errors = []
    urls = set()
    listeners = {
        "pageerror": lambda error: errors.append(error),
        "console": lambda message: message.type == "error" and errors.append(message.text),
        "request": lambda request: urls.add(request.url),
    }
    pages = []

    def open_page(*maps, is_phone=False, **options):
        if maps:
            view(*maps, path, **options)
        phone = {"viewport": {"width": 360, "height": 640}, "device_scale_factor": 3, "has_touch": True}
        page = browser.new_page(offline=True, **phone) if is_phone else desktop_page
        pages.append(page)
        for event, listener in listeners.items():
            page.on(event, listener)
        page.goto(path.as_uri())
        return page

    yield open_page
    for page in pages:
        for event, listener in listeners.items():
            page.remove_listener(event, listener)
    assert errors == []
    assert urls == {path.as_uri()}


class Street(NamedTuple):
    map_: Map
    drive: Drive
    truth: Map


@pytest.fixture
def build_street():
    """Return a builder of a ``Street``: lines along the x axis from -50 to 50, each layer at a different y.

    y =  20   map: boundary, score 0.3
    y =  10   detections, score 0.6
    y =   0   trajectory
    y = -10   truth
    y = -20   map: divider, score 0.9
    """

    def build_street(origin_m=(0.0, 0.0), name="town"):
        def build_line_m(y_m):
            return np.array([[-50, y_m], [50, y_m]]) + origin_m

        boundary = MapElement("boundary", build_line_m(20), 0.3)
        divider = MapElement(
            "divider", build_line_m(-20), 0.9, {"mark": name}, id=2**60 + 1, frames=12, uncertainty_m=0.07
        )
        detection = Element("divider", [[-25, 10], [25, 10]], 0.6)
        frames = [Frame(Pose.from_xy_yaw(origin_m[0] + x_m, origin_m[1], 0), [detection]) for x_m in (-25, 25)]
        return Street(
            Map([boundary, divider], name),
            Drive.from_frames(frames, name=f"drive {name}", site=name),
            Map([MapElement("divider", build_line_m(-10))], name),
        )

    return build_street


@pytest.fixture
def write_marker_orthophoto(tmp_path):
    """Return a writer of a 2 x 2 tile orthophoto that is empty but for a green square of 4 m around (25, 40)."""

    def write_marker_orthophoto(site, reference):
        pixels = np.zeros((512, 512, 4), np.uint8)
        pixels[92:132, 230:270] = (0, 255, 0, 255)
        tile = RasterTile(pixels, np.array([[0, 51.2], [51.2, 51.2], [0, 0]]))
        write_geotiff(tmp_path / "a.tif", [tile], np.array([[-51.2, 0], [51.2, 102.4]]), 0.1, site, reference)
        return tmp_path / "a.tif"

    return write_marker_orthophoto
