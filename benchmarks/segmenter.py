"""Measure the surface segmenter's intersection over union on rendered images that its training did not include.

python benchmarks/segmenter.py --images 40
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch

from laneweave.camera.segmentation.checkpoint import load_segmenter
from laneweave.model.surface_classes import SurfaceClass
from laneweave.runtime.progress import skip_progress
from laneweave.training.segmenter.examples import LABEL_SETS, cache_examples

GROUPS = {
    "road": {SurfaceClass.ROAD},
    "paint": {SurfaceClass.WHITE_PAINT, SurfaceClass.YELLOW_PAINT},
    "kerb and other ground": {SurfaceClass.KERB, SurfaceClass.OTHER_GROUND},
    "occluder": {SurfaceClass.OCCLUDER},
}


def select_groups(weights, label_sets):
    """Return the (groups, H, W) masks of the group with the highest total of the (labels, H, W) ``weights``."""
    membership = np.array([[group.issuperset(classes) for classes in label_sets] for group in GROUPS.values()], float)
    return np.tensordot(membership, weights, 1).argmax(0) == np.arange(len(GROUPS))[:, None, None]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--head", type=Path)
    parser.add_argument("--images", type=int, default=40)
    parser.add_argument("--seed", type=int, default=1, help="the shipped head was trained with seed 0")
    options = parser.parse_args()
    segmenter = load_segmenter(options.head, device="cpu")
    blocks = segmenter.head.settings.blocks
    counts = {"realistic": [], "schematic": []}
    with tempfile.TemporaryDirectory() as directory:
        paths = cache_examples(Path(directory), segmenter.backbone, blocks, options.images, options.seed, skip_progress)
        for example in map(np.load, paths):
            probabilities = segmenter.classify_pixels(example["image"], torch.tensor(example["features"]).float())
            predicted = select_groups(probabilities, LABEL_SETS[: len(SurfaceClass)])
            expected = select_groups(example["coverage"], LABEL_SETS)
            style = "schematic" if example["is_schematic"] else "realistic"
            counts[style].append(np.sum((predicted & expected, predicted | expected), (2, 3)))
    for style, values in counts.items():
        scores = 100 * np.divide(*np.sum(values, 0))
        cells = ", ".join(f"{name} {score:.0f}" for name, score in zip(GROUPS, scores, strict=True))
        print(f"{len(values)} {style} images: {cells}")


if __name__ == "__main__":
    main()
