"""Decoders from a BEV to polylines, with their queries and losses."""
