"""Select the drives and ground truth that belong to a map, and render them to an HTML page or a PNG image."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from laneweave.evaluation.pairing import MapSource, load_truth_maps
from laneweave.georeferencing.maps import reproject
from laneweave.georeferencing.poses import reproject_drive
from laneweave.model import Drive, Map
from laneweave.model.drop_reasons import DropReason
from laneweave.model.pose import MAX_COORDINATE_M
from laneweave.model.reference import KNOWN_SITES
from laneweave.model.review import Validation
from laneweave.runtime.errors import InputError
from laneweave.runtime.extras import require_extra
from laneweave.runtime.filesystem import PathLike, write_atomically
from laneweave.runtime.text import format_names
from laneweave.visualization.html import render_html
from laneweave.visualization.overwrite import check_view_output
from laneweave.visualization.png import IMAGE_WIDTH_PX, render_png
from laneweave.visualization.scene import Overlay, Scene, build_scene
from laneweave.workflows.map_inputs import load_single_map, select_drives

_ORTHOPHOTO_MARGIN_M = 30.0
_MAX_ORTHOPHOTO_PIXELS = 40_000_000


def view(
    map_: Map | PathLike | None,
    out: PathLike,
    *,
    drives: Drive | Iterable[Drive] = (),
    truth: MapSource | None = None,
    area_m: Sequence[float] | None = None,
    overlays: Sequence[Overlay] = (),
    orthophoto: PathLike | None = None,
    validation: Validation | None = None,
) -> dict[str, int]:
    """Write an image (``.png``) or a page that works offline (``.html``). Return the omitted inputs' counts by reason.

    Any of ``map_``, ``drives`` and ``truth`` may be absent. Of several drives or truth maps, the one named after the
    map's file is shown, or else those of the map's site. ``area_m`` is the area to show: x_min, y_min, x_max, y_max.
    ``overlays`` are additional layers, drawn on top. ``orthophoto`` is a GeoTIFF, drawn underneath.
    ``validation`` is the result of ``validate`` for this map, whose findings and coverage are then shown.
    """
    suffix = Path(out).suffix.lower()
    if suffix not in (".html", ".htm", ".png"):
        raise InputError(f"out (-o) must end in .html or .png, got {out}")
    check_view_output(Path(out))
    if area_m is not None:
        _check_area(area_m)
    all_drives = [drives] if isinstance(drives, Drive) else list(drives)
    if map_ is None and truth is None and orthophoto is None and not all_drives:
        raise InputError(
            "there is nothing to show: pass a map, drives (--drives), truth (--truth) or orthophoto (--orthophoto)"
        )
    is_map_file = not isinstance(map_, Map | None)
    map_name, map_ = (None, None) if map_ is None else load_single_map(map_)
    drives = select_drives(all_drives, map_name, None if map_ is None else map_.site)
    site = next((source.site for source in (map_, *drives) if source is not None and source.site), None)
    all_truths = {} if truth is None else load_truth_maps(truth)
    truths = _select_truths(all_truths, [map_name, drives[0].name if len(drives) == 1 else None], site)
    title = map_name or site or next((truth.site for truth in truths if truth.site), "Map")
    references = [drive.reference for drive in drives] + [truth.reference for truth in truths]
    reference = map_.reference if map_ else next(filter(None, references), None)
    drives = [reproject_drive(drive, reference) for drive in drives]
    truths = [reproject(truth, reference) for truth in truths]
    scene = build_scene(title, map_, drives, truths, overlays)
    scene = replace(scene, area_m=area_m, reference=reference, validation=validation)
    if orthophoto is not None:
        scene = _add_orthophoto(scene, Path(orthophoto).expanduser(), site, is_png=suffix == ".png")
    write_atomically(out, render_png(scene) if suffix == ".png" else render_html(scene))
    dropped = Counter[str](
        {
            DropReason.DRIVES_OF_OTHER_MAPS: len(all_drives) - len(drives),
            DropReason.TRUTHS_OF_OTHER_MAPS: len(all_truths) - len(truths),
        }
    )
    # The counts of a map from memory are those of its merge, which the caller has already.
    for source in [*truths, *([map_] if map_ and is_map_file else [])]:
        dropped.update(source.dropped)
    return dict(+dropped)


def _add_orthophoto(scene: Scene, path: Path, site: str | None, *, is_png: bool) -> Scene:
    """Read the part of the GeoTIFF that surrounds the scene, at no finer a resolution than the output can hold."""
    require_extra("camera", "reading an orthophoto", "rasterio")
    from laneweave.formats.geotiff import read_geotiff_frame, read_geotiff_tiles

    file_site, file_reference = read_geotiff_frame(path)
    reference = scene.reference or KNOWN_SITES.get(site or "")
    if site and file_site and site != file_site and not (reference and file_reference):
        raise InputError(f"the orthophoto {path} is of site {file_site!r}, expected {site!r}: pass that site's file")
    bounds_m = None
    min_pixel_m = 0.0
    if scene.area_m is not None or not scene.is_truth_only:
        min_m, max_m = scene.bounds_m
        bounds_m = np.array([min_m - _ORTHOPHOTO_MARGIN_M, max_m + _ORTHOPHOTO_MARGIN_M])
        min_pixel_m = (max_m - min_m).max() / IMAGE_WIDTH_PX if is_png else 0.0
    tiles = read_geotiff_tiles(path, reference, bounds_m, min_pixel_m, _MAX_ORTHOPHOTO_PIXELS)
    if not tiles:
        raise InputError(f"the orthophoto {path} has no pixel in the area shown: pass a file of the same site")
    return replace(scene, orthophoto=tiles, reference=reference or file_reference)


def _check_area(area_m: Sequence[float]) -> None:
    ranges_m = zip(area_m[:2], area_m[2:], strict=True)
    if len(area_m) != 4 or not all(-MAX_COORDINATE_M <= low <= high - 1 < MAX_COORDINATE_M for low, high in ranges_m):
        raise InputError(
            f"area_m (--area) must be XMIN YMIN XMAX YMAX, at least 1 m wide and high, got {tuple(area_m)}"
        )


def _select_truths(truths: Mapping[str, Map], names: Sequence[str | None], site: str | None) -> list[Map]:
    """Return the first truth map that is named one of ``names`` or ``site``, or else all truth maps of ``site``."""
    for name in (*names, site):
        if name and name in truths:
            return [truths[name]]
    selected = [truth for truth in truths.values() if site is None or truth.site == site or len(truths) == 1]
    if truths and (not selected or len({truth.site for truth in selected}) > 1):
        raise InputError(
            f"cannot determine which truth map to show ({format_names(truths)}): pass its file as truth (--truth)"
        )
    return selected
