"""Training of the learned engine. ``examples`` and ``labels`` run in worker processes, and must not import PyTorch."""
