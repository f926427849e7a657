"""The learned engine, which is the default. It runs on ONNX Runtime, and ``laneweave.training.merger`` trains it."""
