"""Camera logs from one uncalibrated, forward-facing video camera. Nothing here needs a model or PyTorch."""
