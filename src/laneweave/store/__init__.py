"""The map store: drives and merged tiles on disk, from which maps are updated incrementally."""
