"""Ray-cast images and videos of a straight street along the x axis, with a known camera.

y =  9     wall
y =  1.8   solid line, 0.3 m wide
y =  0     the camera's path, with a red square of 2 m around x = 25
y = -9     wall
"""

from fractions import Fraction

import av
import cv2
import numpy as np

from laneweave.model.cameras import Shot

WIDTH_PX = 400
HEIGHT_PX = 240
FOV_DEG = 70.0
HEIGHT_M = 1.4
FOCAL_LENGTH_PX = WIDTH_PX / 2 / np.tan(np.radians(FOV_DEG / 2))
INTRINSICS = np.array([[FOCAL_LENGTH_PX, 0, 199.5], [0, FOCAL_LENGTH_PX, 119.5], [0, 0, 1]])
PIXELS_PX = np.stack(np.meshgrid(np.arange(WIDTH_PX), np.arange(HEIGHT_PX)), -1).astype(float)
HOOD_ROWS = 195 + 20 * np.linspace(-1, 1, WIDTH_PX) ** 2
_TEXTURE = cv2.GaussianBlur(np.random.default_rng(0).normal(0, 150, (512, 512)).astype(np.float32), (0, 0), 2)


def build_extrinsics(pitch_deg=0.0, yaw_deg=0.0):
    """Pitch is positive downwards, and yaw to the left."""
    pitch, yaw = np.radians([pitch_deg, yaw_deg])
    forward = np.array([np.cos(pitch) * np.cos(yaw), np.cos(pitch) * np.sin(yaw), -np.sin(pitch)])
    right = np.array([np.sin(yaw), -np.cos(yaw), 0])
    return np.vstack((np.column_stack((right, np.cross(forward, right), forward, (0, 0, HEIGHT_M))), (0, 0, 0, 1)))


def render_street(x_m, extrinsics, *, has_hood=False, pixels_px=PIXELS_PX):
    """``pixels_px`` is the pinhole position that each pixel of the result shows."""
    points = (pixels_px - INTRINSICS[:2, 2]) / FOCAL_LENGTH_PX
    rays = (points @ extrinsics[:3, :2].T + extrinsics[:3, 2]).astype(np.float32)
    ground_depths_m = HEIGHT_M / np.maximum(-rays[..., 2], 1e-3)
    depths_m = np.minimum(ground_depths_m, 9 / np.maximum(np.abs(rays[..., 1]), 1e-3))
    is_ground = depths_m == ground_depths_m
    x, y, z = np.moveaxis(rays * depths_m[..., None] + np.float32([x_m, 0, HEIGHT_M]), 2, 0)
    texture = cv2.remap(_TEXTURE, x * 3 % 511, np.where(is_ground, y, z + y * 3) * 8 % 511, cv2.INTER_LINEAR)
    # The contrast falls with depth, which prevents aliasing.
    grey = np.where(is_ground, 80 + 0.3 * texture, 140 + 2 * texture)
    grey += (110 - grey) * (depths_m / 90).clip(0, 1)
    grey[is_ground & (np.abs(y - 1.8) < 0.15)] = 230
    image = np.repeat(grey.clip(0, 255).astype(np.uint8)[..., None], 3, 2)
    image[is_ground & (np.abs(x - 25) < 1) & (np.abs(y) < 1)] = (220, 30, 30)
    if has_hood:
        image[PIXELS_PX[..., 1] > HOOD_ROWS] = (20, 30, 70)
    return image


def write_shot(path, pixels, extrinsics, **fields):
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(path), pixels[..., ::-1])
    return Shot("front", path, WIDTH_PX, HEIGHT_PX, INTRINSICS, extrinsics, **fields)


def write_video(path, images, times_ms, *, rotation_deg=0, is_mirrored=False):
    """Store the images so that a player that applies the display matrix shows them as given."""
    stored = [np.rot90(image[:, ::-1] if is_mirrored else image, -rotation_deg // 90) for image in images]
    options = {"movflags": "faststart"} if path.suffix == ".mp4" else {}
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream("libx264", 10, {"crf": "16", "preset": "veryfast", "g": "8", "b_strategy": "0"})
        stream.cctx.height, stream.cctx.width = stored[0].shape[:2]
        stream.cctx.time_base = Fraction(1, 1000)
        if rotation_deg or is_mirrored:
            stream.set_display_rotation(rotation_deg, hflip=is_mirrored)
        for image, time_ms in zip(stored, times_ms, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), format="rgb24")
            frame.pts = int(time_ms)
            frame.time_base = Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
