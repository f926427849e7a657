"""Measure the HTML page's frame times while panning and zooming a large map, in headless Chromium with no GPU.

python benchmarks/page.py ../shared/data
"""

import argparse
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

import laneweave as lw
from laneweave.georeferencing.maps import transform_map

COPY_COUNT = 42
COLUMN_COUNT = 5
SPACING_M = (1600.0, 900.0)
# Sends one input event per frame, as a mouse does, and returns the frame times in milliseconds.
GESTURE_SCRIPT = """async (isZoom) => {
  const frameTimesMs = [];
  let previousMs = performance.now();
  for (let i = 0; i < 120; i++) {
    if (isZoom) zoomBy(i < 60 ? 1.08 : 1 / 1.08); else panBy(i < 60 ? 3 : -3, 0);
    await new Promise(requestAnimationFrame);
    const nowMs = performance.now();
    frameTimesMs.push(nowMs - previousMs);
    previousMs = nowMs;
  }
  return frameTimesMs;
}"""


def build_city_map(data_directory):
    """Return the real Boston map with its lanes, repeated on a grid. Only the first copy's lane links are correct."""
    drives = [
        drive for drive in lw.read_drives(data_directory / "real-drives/drives") if drive.site == "boston-seaport"
    ]
    boston = lw.add_lanes(lw.merge(drives), drives)
    copies = []
    for index in range(COPY_COUNT):
        row, column = divmod(index, COLUMN_COUNT)
        offset_m = np.array([column, row]) * SPACING_M
        copies.append(transform_map(boston, lambda points_m, offset_m=offset_m: points_m + offset_m))
    elements = [element for copy in copies for element in copy.elements]
    return replace(boston, elements=elements, lanes=[lane for copy in copies for lane in copy.lanes])


def main(data_directory):
    map_ = build_city_map(data_directory)
    with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
        path = Path(directory) / "map.html"
        lw.view(map_, path)
        print(f"{map_.length_m / 1000:,.0f} km of lines, {len(map_.lanes):,} lanes: {path.stat().st_size / 1e6:.1f} MB")
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        page = browser.new_page(viewport={"width": 1280, "height": 720})
        page.goto(path.as_uri())
        page.wait_for_selector("#map[aria-busy=false]")
        print(f"First drawn after {page.evaluate('performance.now()') / 1000:.1f} s")
        for name, is_zoom in (("Dragging the whole map", False), ("Zooming in and out", True)):
            median_ms, p95_ms = np.percentile(page.evaluate(GESTURE_SCRIPT, is_zoom), (50, 95))
            print(f"{name}: {median_ms:.0f} ms a frame at the median, {p95_ms:.0f} ms at the 95th percentile")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    main(parser.parse_args().data)
