"""Reprojection of points, poses and maps between site frames and WGS 84."""
