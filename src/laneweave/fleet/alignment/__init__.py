"""Pose correction from the lines that drives share: submap registration and pose graph optimization."""
