"""Merge engines, which turn aligned drive subsets into map elements.

``base`` defines the interface, and ``factory`` creates an engine by name. The ``geometric`` and ``learned`` engines
start from the candidate lines of ``laneweave.association``, and share ``segments``, ``endpoint_pairs`` and
``postprocessing``.
"""
