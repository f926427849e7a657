"""Comparable views of a store's content."""

import laneweave as lw


def read_single_map(store):
    """Return the map of a single-site store, which is a ``MapStore`` or its directory."""
    (map_,) = (store if isinstance(store, lw.MapStore) else lw.MapStore(store)).maps().values()
    return map_


def list_elements(map_):
    return [(e.id, e.category, e.points.tolist(), e.score, e.attributes) for e in map_.elements]


def list_geometry(map_):
    """Like ``list_elements``, but independent of ids and order, and rounded to millimetres."""
    return sorted((e.category, e.points.round(3).tolist(), e.score) for e in map_.elements)


def list_files(directory):
    return {path.relative_to(directory) for path in directory.rglob("*") if path.is_file()}
