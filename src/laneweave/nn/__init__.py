"""The PyTorch utilities that the llm engine, the camera model and training share."""
