"""Training of the segmentation head on rendered images."""
