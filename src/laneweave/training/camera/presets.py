"""Training recipes, selected by ``--preset``."""

from dataclasses import dataclass, replace

import msgspec

from laneweave.camera.settings import CameraSettings
from laneweave.training.config import StageConfig

STAGES = ("encoder", "single", "fusion", "selection")


@dataclass(frozen=True)
class Recipe:
    """Everything except the data that determines a trained model. The field names are stored in checkpoints."""

    settings: CameraSettings
    stages: dict[str, StageConfig]
    """By name. ``encoder`` and ``single`` pretrain the encoder and the decoder; the paper has only the other two."""
    helpers: tuple[int, ...]
    """Helper counts, of which each batch of the fusion stage samples one."""
    labelled_frames: int
    """Maximum number of training examples for the selection stage."""
    frozen_encoder: bool = False
    """Freeze the encoder after its stage. Each frame is then encoded once, and BEVs are randomly mirrored."""
    depth_weight: float = 3.0
    helper_error_m: float = 0.0
    """Maximum standard deviation of the noise added to helper positions."""
    weight_decay: float = 0.01
    seed: int = 0


_SKIPPED_STAGE = StageConfig(0, batch_size=4, accumulation_steps=8, learning_rate=6e-4, warm_up_steps=500)

PRESETS = {
    # 24 epochs over the 28,130 nuScenes training frames, at an effective batch size of 32.
    "paper": Recipe(
        CameraSettings(),
        {
            "encoder": _SKIPPED_STAGE,
            "single": _SKIPPED_STAGE,
            "fusion": StageConfig(21_100, batch_size=1, accumulation_steps=32, learning_rate=6e-4, warm_up_steps=500),
            "selection": StageConfig(5_000, batch_size=4, accumulation_steps=8, learning_rate=6e-4, warm_up_steps=500),
        },
        helpers=(0, 2, 2, 2),
        labelled_frames=10_000,
    ),
    "small": Recipe(
        CameraSettings(
            backbone=None,
            image_width_px=192,
            image_height_px=64,
            ground_rows=True,
            cell_m=0.6,
            nearest_m=2.5,
            depth_bins=64,
            lifted_width=16,
            bev_width=32,
            semantic_width=8,
            fusion_heads=1,
            fusion_samples=2,
            filter_width=16,
            queries="proposals",
            width=64,
            layers=3,
            samples=2,
            instances=32,
            extra_instances=0,
            points=16,
            dropout=0.0,
            selector="small",
        ),
        {
            "encoder": StageConfig(6_000, batch_size=4, accumulation_steps=1, learning_rate=4e-3, warm_up_steps=50),
            "single": StageConfig(7_000, batch_size=8, accumulation_steps=1, learning_rate=2e-3, warm_up_steps=100),
            "fusion": StageConfig(3_500, batch_size=8, accumulation_steps=1, learning_rate=1e-3, warm_up_steps=50),
            "selection": StageConfig(800, batch_size=32, accumulation_steps=1, learning_rate=2e-3, warm_up_steps=30),
        },
        helpers=(0, 1, 2, 2, 2, 3),
        labelled_frames=1_200,
        frozen_encoder=True,
        depth_weight=0.1,
        helper_error_m=0.6,
        weight_decay=0.05,
    ),
}
PRESETS["surfaces"] = replace(
    PRESETS["small"],
    settings=msgspec.structs.replace(PRESETS["small"].settings, encoder="surfaces", context_m=30.0),
    stages={
        "encoder": StageConfig(3_000, batch_size=4, accumulation_steps=1, learning_rate=4e-3, warm_up_steps=50),
        "single": StageConfig(2_400, batch_size=4, accumulation_steps=1, learning_rate=1.2e-3, warm_up_steps=50),
        "fusion": StageConfig(1_200, batch_size=4, accumulation_steps=1, learning_rate=7e-4, warm_up_steps=30),
        "selection": StageConfig(30, batch_size=16, accumulation_steps=1, learning_rate=3e-4, warm_up_steps=20),
    },
    helpers=(1, 2, 2, 2, 2, 0),
    labelled_frames=48,
)
