"""Surround cameras rendered over generated towns, in the nuScenes layout."""

from laneweave.simulation.cameras.dataset import CameraSummary, simulate_cameras

__all__ = ["CameraSummary", "simulate_cameras"]
