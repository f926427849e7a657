"""Operating the page through its controls, and reading its text and pixels."""

import re

import numpy as np

UTM_ORIGIN_M = np.array([512_345.67, 5_412_345.67])


def read_shown_position_m(page):
    """Return the site coordinates that the page displays."""
    return np.array(re.findall(r"-?\d+\.\d+", page.text_content("#position")), dtype=float)


def read_position_m(page, left, top):
    """Move the pointer to a pixel, and return the site coordinates that the page displays."""
    page.mouse.move(left, top)
    return read_shown_position_m(page)


def find_pixel(page, x_m, y_m):
    """Return the pixel that shows a point given relative to ``UTM_ORIGIN_M``."""
    offset_m = (UTM_ORIGIN_M + np.array([x_m, y_m])).tolist()
    return page.evaluate(
        "(point) => toScreen(point.map((m, axis) => m - scene.origin[axis]), currentViewport)", offset_m
    )


def is_drawn_at(page, x_m, y_m):
    pixel = find_pixel(page, x_m, y_m)
    page.wait_for_selector("#map[aria-busy=false]")
    script = "(map, [x, y]) => map.getContext('2d').getImageData(x, y - 2, 1, 5).data.some(Boolean)"
    return page.eval_on_selector("#map", script, pixel)


def read_details(page):
    """Return the rows of the details panel, which are none if it is hidden."""
    script = "(terms) => terms.map((term) => [term.textContent, term.nextSibling.textContent])"
    return dict(page.eval_on_selector_all("#details:not([hidden]) dt", script))


def read_details_at(page, x_m, y_m):
    page.mouse.click(*find_pixel(page, x_m, y_m))
    return read_details(page)
