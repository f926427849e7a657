"""The ground plan of a world: its road surface and randomised markings, as vectors and as a raster."""

from laneweave.simulation.cameras.plan.pipeline import GroundPlan, rasterize_ground_plan, sample_ground_plan

__all__ = ["GroundPlan", "rasterize_ground_plan", "sample_ground_plan"]
