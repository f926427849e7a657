"""Merging many drives: pose alignment, traversal selection, change detection, stitching and map comparison."""
