"""Build vectorized HD maps offline from vehicles' detections.

The public names are listed in ``__init__.pyi``. They load on first use, which keeps the import and ``--help`` fast.
"""

import os

import lazy_loader

# Otherwise ONNX Runtime stores a machine id and sends telemetry when it loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_load_attribute, _, _public_names = lazy_loader.attach_stub(__name__, __file__)

# The arguments of `require_extra` for each name whose module cannot be imported without an extra.
_REQUIRED_EXTRAS = {
    "perceive": ("camera", "mapping from cameras", "torch", "safetensors", "cv2"),
    "perceive_video": ("camera", "mapping from a video", "torch", "safetensors", "av", "cv2", "rasterio"),
    "read_video_logs": ("camera", "reading a video", "av", "cv2"),
    "write_orthophoto": ("camera", "writing an orthophoto", "cv2", "rasterio"),
    "load_segmenter": ("camera", "segmenting images", "torch", "safetensors", "cv2", "huggingface_hub"),
    "train_segmenter": ("camera", "training the segmenter", "torch", "safetensors", "cv2", "huggingface_hub"),
    "view_frame": ("camera", "drawing a frame's helpers", "torch", "safetensors", "cv2"),
    "train_camera": ("camera", "training a camera model", "torch", "accelerate", "safetensors", "transformers", "cv2"),
    "train_llm": ("llm", "training a language model", "torch", "accelerate", "peft", "safetensors", "transformers"),
    "train_merger": ("train", "training", "torch", "onnx", "onnxscript"),
}
# A star import must work without PyTorch.
__all__ = [name for name in _public_names if name not in _REQUIRED_EXTRAS]


def __getattr__(name: str) -> object:
    if name in _REQUIRED_EXTRAS:
        from laneweave.runtime.extras import require_extra

        require_extra(*_REQUIRED_EXTRAS[name])
    return _load_attribute(name)


def __dir__() -> list[str]:
    return list(__all__)
