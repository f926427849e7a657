"""The nuScenes dataset and its map expansion."""
