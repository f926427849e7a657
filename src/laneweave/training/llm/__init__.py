"""Training of MapMergeLLM: stage 1 learns the coordinate tokens, and stage 2 learns to merge."""
