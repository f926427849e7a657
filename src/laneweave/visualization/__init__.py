"""Render maps, detections and ground truth as PNG images and HTML pages."""
