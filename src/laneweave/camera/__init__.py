"""OptiMVMap: vectorized map detection from the cameras of several vehicles.

The *ego* is the frame being mapped. A *helper* is another frame nearby whose bird's-eye-view (BEV) features are fused
into the ego's. Section and equation numbers refer to the OptiMVMap paper (see docs/papers.md).

The attribute names of every ``nn.Module`` here are ``state_dict`` keys: renaming one invalidates existing checkpoints.
"""
