"""The lane graph, built from a map's lines and vehicle trajectories."""
