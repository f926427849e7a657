"""A site's map with its edits, and with lanes whose ids outlast a rebuild."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

from laneweave.editing.conflicts import find_conflicts
from laneweave.editing.element_edits import apply_element_edits
from laneweave.editing.lane_edits import apply_lane_edits
from laneweave.editing.lane_ids import assign_lane_ids
from laneweave.editing.records import Edit, decode_edit
from laneweave.editing.registration import follow_shifts
from laneweave.model import Drive, Map, Trajectory
from laneweave.model.review import Finding
from laneweave.store.catalog import Catalog
from laneweave.store.export_records import is_store_writable, read_lane_ids, write_lane_ids
from laneweave.store.map_assembly import iterate_trajectories, read_site_map


def read_edits(catalog: Catalog, site: str | None) -> list[Edit]:
    """Return the edits of ``site``, or of all sites for ``None``, oldest first."""
    return [decode_edit(*row) for row in catalog.list_edits(site)]


class EditedSite:
    """One site of an open store that has no pending work.

    The tiles hold only what the drives give. The edits are applied to that on every read, so that no update of the
    tiles can lose one, and reverting one leaves no trace.
    """

    def __init__(self, catalog: Catalog, site: str, *, has_edits: bool = True) -> None:
        self._catalog = catalog
        self._site = site
        self._recorded_edits = read_edits(catalog, site) if has_edits else []
        self._unedited_lanes: Map | None = None
        self._link_errors: dict[int, str] = {}

    @cached_property
    def _merged_map(self) -> Map:
        map_ = read_site_map(self._catalog, self._site, self._catalog.get_references()[self._site], stable_ids=True)
        # Edits need all elements at once. Without any, they stay lazy.
        return replace(map_, elements=tuple(map_.elements)) if self._recorded_edits else map_

    @cached_property
    def _edits(self) -> list[Edit]:
        return follow_shifts(self._recorded_edits, self._merged_map.elements) if self._recorded_edits else []

    def build_map(self) -> Map:
        """Return the map with its element edits, and without lanes."""
        if all(edit.target != "element" for edit in self._edits):
            return self._merged_map
        return replace(self._merged_map, elements=apply_element_edits(self._merged_map.elements, self._edits))

    def add_lanes(self, map_: Map, trajectories: Iterable[Drive | Trajectory], *, saves_ids: bool = False) -> Map:
        """Build the lanes of ``map_``, which comes from ``build_map``, and apply the lane and link edits."""
        from laneweave.lanes.pipeline import add_lanes  # Slow to import.

        root = self._catalog.root
        map_ = add_lanes(map_, trajectories)
        lanes, lane_ids = assign_lane_ids(map_.lanes, read_lane_ids(root, self._site))
        if saves_ids and is_store_writable(root):
            write_lane_ids(root, self._site, lane_ids)
        map_ = replace(map_, lanes=lanes)
        self._unedited_lanes = map_
        if all(edit.target == "element" for edit in self._edits):
            return map_
        lanes, self._link_errors = apply_lane_edits(map_, self._edits)
        return replace(map_, lanes=lanes)

    def build_map_with_lanes(self) -> Map:
        return self.add_lanes(self.build_map(), iterate_trajectories(self._catalog, self._site))

    def list_conflicts(self) -> list[Finding]:
        """Return the edits that later evidence contradicts."""
        if not self._edits:
            return []
        if self._unedited_lanes is None and any(edit.target != "element" for edit in self._edits):
            self.build_map_with_lanes()
        lanes = () if self._unedited_lanes is None else self._unedited_lanes.lanes
        trajectories = iterate_trajectories(self._catalog, self._site)
        return find_conflicts(self._edits, self._merged_map.elements, lanes, trajectories, self._link_errors)
