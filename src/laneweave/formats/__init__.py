"""Readers and writers of file formats.

``parsing`` holds what all readers share, and ``datasets`` the native files of each dataset. ``poses``, ``detections``,
``cameras``, ``maps`` and ``ground_truth`` build on those two.
"""
