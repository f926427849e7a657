"""Image networks: a small CNN trained from scratch, a ResNet with MapTRv2's depth network, and a frozen segmenter."""

from importlib import import_module
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from laneweave.camera.networks.layers import Conv, ResidualBlock, build_conv_block, build_mlp, upsample_like
from laneweave.camera.settings import CameraSettings
from laneweave.nn.checkpoints import translate_pretrained_errors
from laneweave.runtime.extras import require_extra

ASPP_WIDTH = 96


class BackboneOutput(NamedTuple):
    """(N, channels, h, w) maps for N images."""

    features: Tensor
    """Input of the image-space heads."""
    context: Tensor
    """Features to lift into the BEV."""
    depth_logits: Tensor


class SmallBackbone(nn.Module):
    """A three-scale U-Net. It keeps a fine row stride, because the row of a ground pixel determines its range."""

    width = 32

    def __init__(self, settings: CameraSettings) -> None:
        super().__init__()
        self.stem = Conv(3, self.width, (4, 8), settings.strides_px, gain=2.0)
        self.down = nn.Sequential(Conv(self.width, 32, 2, 2, gain=1.4), ResidualBlock(32))
        self.deep = nn.Sequential(Conv(32, 48, 2, 2), ResidualBlock(48), Conv(48, 32, 1))
        self.mix = Conv(self.width, self.width, gain=1.0)
        self.context = Conv(self.width, settings.lifted_width, 1)
        self.depth = Conv(self.width, settings.depth_bins, 1, gain=0.1)

    def forward(self, images: Tensor, camera_parameters: Tensor) -> BackboneOutput:
        """Encode (N, 3, H, W) normalized images. ``camera_parameters`` is unused."""
        fine = self.stem(images).relu_()
        coarse = self.down(fine)
        coarse = coarse + upsample_like(self.deep(coarse), coarse)
        features = self.mix(fine + upsample_like(coarse, fine)).relu_()
        return BackboneOutput(features, self.context(features), self.depth(features))


class ResNetBackbone(nn.Module):
    """A pretrained ResNet and a camera-aware depth network with atrous spatial pyramid pooling (ASPP).

    As in MapTRv2, the ResNet's stem, first stage and batch normalization layers are frozen.
    """

    def __init__(self, settings: CameraSettings, resnet: Any) -> None:
        super().__init__()
        self.resnet = resnet.eval()
        batch_norms = [module for module in resnet.modules() if isinstance(module, nn.BatchNorm2d)]
        for module in (resnet.embedder, resnet.encoder.stages[0], *batch_norms):
            module.requires_grad_(False)
        self.width = width = settings.lifted_width
        self.neck = nn.Sequential(Conv(resnet.config.hidden_sizes[-1], width, 1), build_conv_block(width, width))
        self.gates = build_mlp(16, width, 2 * width)
        self.context = Conv(width, width, 1)
        self.blocks = nn.Sequential(*(ResidualBlock(width) for _ in range(3)))
        self.pyramid = nn.ModuleList(build_conv_block(width, ASPP_WIDTH, dilation=rate) for rate in (1, 6, 12, 18))
        self.overall = Conv(width, ASPP_WIDTH, 1)  # The global-pooling branch of ASPP.
        self.depth = nn.Sequential(build_conv_block(5 * ASPP_WIDTH, width, 1), Conv(width, settings.depth_bins, 1))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.resnet.eval()
        return self

    def forward(self, images: Tensor, camera_parameters: Tensor) -> BackboneOutput:
        """Encode (N, 3, H, W) normalized images, conditioned on (N, 16) ``ImageTransform.camera_parameters``."""
        features = self.neck(self.resnet(images).last_hidden_state)
        context_gate, depth_gate = self.gates(camera_parameters).sigmoid()[..., None, None].chunk(2, 1)
        depth_features = self.blocks(features * depth_gate)
        pooled = upsample_like(self.overall(depth_features.mean((2, 3), keepdim=True)).relu(), depth_features)
        depth_logits = self.depth(torch.cat([*(branch(depth_features) for branch in self.pyramid), pooled], 1))
        return BackboneOutput(features, self.context(features * context_gate), depth_logits)


class Segmenter:
    """A pretrained semantic segmentation model. It is neither trained nor saved in checkpoints."""

    def __init__(self, name: str) -> None:
        model_class = _import_transformers().AutoModelForSemanticSegmentation
        with translate_pretrained_errors(f"the model {name!r}"):
            self._model = model_class.from_pretrained(name, trust_remote_code=False).eval()
        self.class_count: int = self._model.config.num_labels

    @torch.no_grad()
    def __call__(self, images: Tensor, size: tuple[int, ...]) -> Tensor:
        """Return (N, classes, *size) probabilities for (N, 3, H, W) ImageNet-normalized images."""
        logits = self._model.to(images.device)(pixel_values=images).logits
        return functional.interpolate(logits.float().softmax(1), size, mode="area")


def load_pretrained_resnet(name: str) -> Any:
    """Load a ``transformers.ResNetModel`` of stride 32 by its Hugging Face name or directory."""
    transformers = _import_transformers()
    with translate_pretrained_errors(f"the model {name!r}"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if config.model_type != "resnet" or len(config.depths) != 4 or config.downsample_in_first_stage:
            raise ValueError("backbone must be a ResNet with 4 stages and a stride of 32")
        return transformers.ResNetModel.from_pretrained(name, config=config, dtype=torch.float32)


def build_resnet(**config: Any) -> Any:
    """Build a randomly initialized ``transformers.ResNetModel`` from ``ResNetConfig`` arguments."""
    transformers = _import_transformers()
    return transformers.ResNetModel(transformers.ResNetConfig(**config))


def _import_transformers() -> Any:
    """Import transformers on demand, because the import takes seconds."""
    require_extra("camera", "a ResNet or a segmenter", "transformers")
    return import_module("transformers")
