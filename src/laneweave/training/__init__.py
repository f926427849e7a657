"""Training of the learned engine, the llm engine and the camera model. It needs the ``train`` extra (PyTorch)."""
