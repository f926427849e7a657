"""Training of the OptiMVMap camera model."""
