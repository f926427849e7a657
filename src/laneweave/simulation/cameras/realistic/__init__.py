"""The realistic style: textured triangle meshes on a ground plan, with randomised light, optics and rigs."""

from laneweave.simulation.cameras.realistic.training_images import TrainingImage, render_training_image

__all__ = ["TrainingImage", "render_training_image"]
