import pytest
import torch
from camera.builders import build_tiny_model

import laneweave as lw
from laneweave.camera.checkpoint import save_model
from laneweave.camera.networks.backbones import build_resnet
from laneweave.camera.networks.encoder import Encoder


@pytest.fixture(autouse=True)
def fixed_torch_seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def dataset_root(tmp_path_factory):
    """One rendered training town and one validation town, each with four passes of two frames."""
    root = tmp_path_factory.mktemp("rendered")
    lw.simulate_cameras(root, towns=1, test_towns=1, passes=4, frames=2)
    return root


@pytest.fixture(scope="session")
def logs(dataset_root):
    return lw.read_camera_logs(dataset_root, split="train")


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    save_model(build_tiny_model(), directory, {})
    return directory


@pytest.fixture(scope="session")
def resnet_directory(tmp_path_factory):
    torch.manual_seed(0)
    network = build_resnet(embedding_size=8, hidden_sizes=[16, 16, 32, 32], depths=[1, 1, 1, 1])
    for name, buffer in network.named_buffers():
        if name.endswith("running_mean"):
            buffer.normal_(std=0.1)
    directory = tmp_path_factory.mktemp("resnet")
    network.save_pretrained(directory)
    return str(directory)


@pytest.fixture(scope="session")
def segmenter_directory(tmp_path_factory):
    """A segmenter with five classes. Label images have eight."""
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    torch.manual_seed(0)
    sizes = {"hidden_sizes": [8] * 4, "depths": [1] * 4, "num_attention_heads": [1] * 4, "decoder_hidden_size": 8}
    network = SegformerForSemanticSegmentation(SegformerConfig(**sizes, num_labels=5, initializer_range=0.5))
    directory = tmp_path_factory.mktemp("segmenter")
    network.save_pretrained(directory)
    return str(directory)


@pytest.fixture
def encoded_frames(monkeypatch):
    """The image bytes of each frame that is passed to any encoder."""
    frames = []
    original_forward = Encoder.forward

    def record_forward(encoder, batch):
        frames.extend(images.numpy().tobytes() for images in batch.images.split(batch.camera_counts))
        return original_forward(encoder, batch)

    monkeypatch.setattr(Encoder, "forward", record_forward)
    return frames
