"""The ``small`` preset's model, which pools the repeated detections of a prompt before its first layer."""
