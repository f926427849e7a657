"""The file layouts of third-party datasets, which the pose, camera, ground truth and map readers build on."""
