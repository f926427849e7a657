"""Pose sources, and the lookup of poses for frames that hold none."""
