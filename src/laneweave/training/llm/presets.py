"""The training recipes that ``preset`` (``--preset``) selects."""

from dataclasses import dataclass

from laneweave.engines.llm.settings import LlmSettings
from laneweave.training.config import StageConfig


@dataclass(frozen=True)
class Recipe:
    """Everything that determines a trained model, except the user's data. Checkpoints store it by field name."""

    base: str | None
    """The name or directory of the pretrained model, or ``None`` for the small model."""
    settings: LlmSettings
    errors: str
    """The simulated detection errors: a preset of ``SimulatedScenes``."""
    coordinates: StageConfig
    """Stage 1."""
    merging: StageConfig
    """Stage 2."""
    association: bool = True
    """Whether stage 2 adds the association loss."""
    weight_decay: float = 0.01
    rank: int = 16
    """The rank of the LoRA adapters."""
    seed: int = 0
    town_fraction: float = 0.0
    """With truth maps, the fraction of the scenes that come from generated towns."""

    def get_stage_config(self, stage: int) -> StageConfig:
        """Return the configuration of ``stage`` 1 or 2."""
        return self.coordinates if stage == 1 else self.merging


PRESETS = {
    # Stage 2's batch size, learning rate, warm-up and weight decay are from the paper, which omits the other values.
    "paper": Recipe(
        "Qwen/Qwen3.5-4B",
        LlmSettings(frame_spacing_m=0.0, canonical_inputs=False),
        "paper",
        coordinates=StageConfig(
            2_000, batch_size=16, accumulation_steps=8, learning_rate=1e-3, warm_up_steps=100, validation_examples=224
        ),
        merging=StageConfig(
            5_000, batch_size=1, accumulation_steps=8, learning_rate=2e-4, warm_up_steps=200, validation_examples=64
        ),
    ),
    "small": Recipe(
        None,
        LlmSettings(
            layout="compact",
            windows=True,
            range_m=150.0,
            whole_scenes=False,
            tile_m=24.0,
            margin_m=4.0,
            frames=20,
            frame_spacing_m=0.0,
            step_m=4.0,
            prompt_tokens=6144,
            answer_tokens=512,
            drafts=3,
        ),
        "mixed",
        coordinates=StageConfig(
            30, batch_size=28, accumulation_steps=2, learning_rate=1.2e-3, warm_up_steps=20, validation_examples=56
        ),
        merging=StageConfig(
            1_300, batch_size=8, accumulation_steps=2, learning_rate=1.7e-3, warm_up_steps=50, validation_examples=64
        ),
        weight_decay=0.03,
    ),
}
