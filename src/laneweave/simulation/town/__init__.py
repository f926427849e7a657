"""Procedurally generated towns: ground-truth maps with lanes, which contain no real map data."""

from laneweave.simulation.town.pipeline import generate_town

__all__ = ["generate_town"]
