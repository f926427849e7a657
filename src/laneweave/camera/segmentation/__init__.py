"""Per-pixel surface classes from a frozen DINOv2 backbone and a small head that is trained on rendered images."""
