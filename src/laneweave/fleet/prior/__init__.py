"""Updating an existing map from new drives."""
