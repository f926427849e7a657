"""Polylines, and the compiled kernels that work on them."""
