"""The detector model of the ``realistic`` preset. ``pipeline`` calls its stages in order.

Positions in the ground plane are complex numbers ``x + iy``. ``positions_m`` are in the site frame, and ``ego_m`` in
the ego frame.
"""
