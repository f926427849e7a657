"""Deferred shading of a visibility buffer that has 2 x 2 samples a pixel."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from laneweave.geometry.jit import compile_kernel, inline_kernel
from laneweave.model.arrays import Floats
from laneweave.model.cameras import SCENE_CLASSES
from laneweave.model.surface_classes import SurfaceClass
from laneweave.simulation.cameras.ground import Field, IndexField
from laneweave.simulation.cameras.realistic.appearance import GroundMaterials, Illumination
from laneweave.simulation.cameras.realistic.ground_shader import is_off_road, sample_field, shade_ground
from laneweave.simulation.cameras.realistic.meshes import COLOUR, CUTOUT, GLOSS, NORMAL, SCENE_CLASS, TEXTURE, UV, Mesh
from laneweave.simulation.cameras.realistic.patterns import NEUTRAL
from laneweave.simulation.cameras.realistic.rasterizer import (
    Vector,
    add_scaled,
    cross_product,
    dot_product,
    get_vertex_vector,
    project_point,
)
from laneweave.simulation.cameras.realistic.terrain import KERB_SCENE_CLASS, Terrain
from laneweave.simulation.cameras.realistic.textures import Atlas, sample_texture
from laneweave.simulation.cameras.surfaces import PAINT, ROAD, clamp_unit, mix_colours, scale_colour

Bytes = NDArray[np.uint8]

_SKY = SCENE_CLASSES.index("sky")
_ROAD, _WHITE_PAINT, _YELLOW_PAINT, _KERB, _OTHER_GROUND, _OCCLUDER = map(int, SurfaceClass)
_UP = (0.0, 0.0, 1.0)
_UNTINTED = (NEUTRAL / 255,) * 3


class ShaderInputs(NamedTuple):
    """All that the shader reads. Projections are (3, 4), as for ``rasterize_mesh``."""

    origin_m: Vector
    site_from_pixel: Floats
    """(3, 4): maps column, row and 0 to the ray that advances 1 m along the optical axis."""
    focal_px: float
    mesh: Mesh
    face_numbers: IndexField
    paint_mesh: Mesh
    paint_numbers: IndexField
    terrain: Terrain
    kerb_height_m: float
    materials: GroundMaterials
    light: Illumination
    sun_projection: Floats
    sun_inverse_depths: Field
    overhead_projection: Floats
    sky_occlusion: Field
    """The fraction of the sky that objects hide from the ground, seen through ``overhead_projection``."""
    atlas: Atlas


class _Fragment(NamedTuple):
    depth_m: float
    albedo: Vector
    normal: Vector
    gloss: float
    scene_class: int
    surface_class: int


@inline_kernel
def _normalize_vector(vector: Vector) -> Vector:
    return scale_colour(vector, 1 / math.sqrt(dot_product(vector, vector) + 1e-18))


@inline_kernel
def _interpolate_attribute(mesh: Mesh, face: int, column: int, second: float, third: float) -> Vector:
    value = scale_colour(get_vertex_vector(mesh, face, 0, column), 1 - second - third)
    value = add_scaled(value, get_vertex_vector(mesh, face, 1, column), second)
    return add_scaled(value, get_vertex_vector(mesh, face, 2, column), third)


@inline_kernel
def _sample_face(inputs: ShaderInputs, face: int, ray: Vector) -> _Fragment:
    """Intersect a ray with a face by the Möller-Trumbore method, and sample the face's material."""
    mesh = inputs.mesh
    corner = get_vertex_vector(mesh, face, 0, 0)
    first_edge = add_scaled(get_vertex_vector(mesh, face, 1, 0), corner, -1.0)
    second_edge = add_scaled(get_vertex_vector(mesh, face, 2, 0), corner, -1.0)
    offset = add_scaled(inputs.origin_m, corner, -1.0)
    flat_normal = cross_product(first_edge, second_edge)
    inverse = 1 / (dot_product(ray, flat_normal) + 1e-18)
    depth_m = -dot_product(offset, flat_normal) * inverse
    moment = cross_product(ray, offset)
    second = clamp_unit(dot_product(second_edge, moment) * inverse)
    third = clamp_unit(-dot_product(first_edge, moment) * inverse)
    normal = _interpolate_attribute(mesh, face, NORMAL, second, third)
    normal = _normalize_vector(flat_normal if dot_product(normal, normal) == 0 else normal)
    is_cutout = mesh[face, 0, CUTOUT] > 0
    if dot_product(normal, ray) > 0 and not is_cutout:
        normal = scale_colour(normal, -1.0)
    albedo = get_vertex_vector(mesh, face, 0, COLOUR)
    if mesh[face, 0, TEXTURE] >= 0:
        u, v, _ = _interpolate_attribute(mesh, face, UV, second, third)
        uv = get_vertex_vector(mesh, face, 0, UV)
        uv_area = cross_product(
            add_scaled(get_vertex_vector(mesh, face, 1, UV), uv, -1.0),
            add_scaled(get_vertex_vector(mesh, face, 2, UV), uv, -1.0),
        )[2]
        footprint = depth_m / inputs.focal_px * math.sqrt(abs(uv_area * inverse))
        red, green, blue, alpha = sample_texture(inputs.atlas, int(mesh[face, 0, TEXTURE]), u, v, footprint)
        tint = mix_colours(_UNTINTED, albedo, 1.0 if is_cutout else alpha)
        albedo = (red * tint[0], green * tint[1], blue * tint[2])
    scene_class = int(mesh[face, 0, SCENE_CLASS])
    surface_class = _KERB if scene_class == KERB_SCENE_CLASS else _OCCLUDER
    return _Fragment(depth_m, albedo, normal, np.float64(mesh[face, 0, GLOSS]), scene_class, surface_class)


@inline_kernel
def _get_paint_coverage(inputs: ShaderInputs, row: int, column: int) -> tuple[float, float]:
    white = 0.0
    yellow = 0.0
    for sample in range(4):
        number = inputs.paint_numbers[2 * row + (sample >> 1), 2 * column + (sample & 1)]
        if number > 0:
            is_white = inputs.paint_mesh[number - 1, 0, COLOUR] == _WHITE_PAINT
            white += 0.25 * is_white
            yellow += 0.25 * (not is_white)
    return white, yellow


@inline_kernel
def _sample_ground(inputs: ShaderInputs, ray: Vector, depth_m: float, z_m: float, row: int, column: int) -> _Fragment:
    x_m, y_m, _ = add_scaled(inputs.origin_m, ray, depth_m)
    # The footprint is elongated at grazing angles. Dithering hides the steps between mipmap levels.
    dither = 0.6 + 0.05 * ((row * 7 + column * 5) & 7)
    footprint_m = dither * depth_m / (inputs.focal_px * math.sqrt(-ray[2]))
    white, yellow = _get_paint_coverage(inputs, row, column)
    albedo, scene_class = shade_ground(
        inputs.atlas, inputs.terrain, inputs.materials, (x_m, y_m, z_m), footprint_m, (white, yellow)
    )
    surface_class = _ROAD if scene_class == ROAD else _OTHER_GROUND
    if scene_class == ROAD and white + yellow >= 0.5:
        scene_class = PAINT
        surface_class = _WHITE_PAINT if white >= yellow else _YELLOW_PAINT
    return _Fragment(depth_m, albedo, _UP, 0.0, scene_class, surface_class)


@inline_kernel
def _trace_ray(inputs: ShaderInputs, face: int, ray: Vector, row: int, column: int) -> _Fragment:
    """Return the nearest of ``face`` (-1 for none), the ground and the sky."""
    fragment = _Fragment(math.inf, _UP, _UP, 0.0, _SKY, _OCCLUDER)
    if face >= 0:
        fragment = _sample_face(inputs, face, ray)
    if ray[2] > -1e-4:
        return fragment
    z_m = inputs.kerb_height_m
    depth_m = (z_m - inputs.origin_m[2]) / ray[2]
    if fragment.depth_m <= depth_m:
        return fragment
    x_m, y_m, _ = add_scaled(inputs.origin_m, ray, depth_m)
    if not is_off_road(inputs.terrain, x_m, y_m):
        z_m = 0.0
        depth_m = -inputs.origin_m[2] / ray[2]
    return fragment if fragment.depth_m <= depth_m else _sample_ground(inputs, ray, depth_m, z_m, row, column)


@inline_kernel
def _compute_sun_visibility(inputs: ShaderInputs, point_m: Vector) -> float:
    """Percentage-closer filtering of the shadow map. Shadows fade out at its border."""
    u, v, depth_m = project_point(inputs.sun_projection, point_m)
    u /= depth_m
    v /= depth_m
    depths = inputs.sun_inverse_depths
    border = min(u, v, len(depths) - 1 - u, len(depths) - 1 - v)
    if not border > 0:
        return 1.0
    limit = 1 / (depth_m - 0.06)
    column = int(u)
    row = int(v)
    low = (depths[row, column] > limit) * (column + 1 - u) + (depths[row, column + 1] > limit) * (u - column)
    high = (depths[row + 1, column] > limit) * (column + 1 - u) + (depths[row + 1, column + 1] > limit) * (u - column)
    return 1 - (low + (high - low) * (v - row)) * min(border * 0.02, 1.0)


@inline_kernel
def _shade_sky(inputs: ShaderInputs, direction: Vector) -> Vector:
    light = inputs.light
    scale = 0.1 / (abs(direction[2]) + 0.2)
    noise = sample_texture(
        inputs.atlas, inputs.materials.noise_texture, direction[0] * scale, direction[1] * scale, 0.0
    )
    clear = mix_colours(light.horizon, light.zenith, clamp_unit(direction[2] * 3.5))
    cloud = scale_colour(light.horizon, noise[1] ** 3)
    return mix_colours(clear, cloud, clamp_unit(light.cloud_cover + 6 * (noise[0] - 1)))


@inline_kernel
def _shade_reflection(inputs: ShaderInputs, direction: Vector, point_m: Vector) -> Vector:
    """Approximate the surroundings by the ground, an irregular dark skyline and the sky."""
    u = 0.25 * direction[0] + 0.04 * point_m[0]
    v = 0.25 * direction[1] + 0.04 * point_m[1] + 0.3 * direction[2]
    noise = sample_texture(inputs.atlas, inputs.materials.noise_texture, u, v, 0.0)
    surroundings = scale_colour(inputs.light.ambient, 0.25 * noise[1] ** 6)
    return mix_colours(surroundings, inputs.light.horizon, clamp_unit(7 * (direction[2] - 0.3) + 14 * (noise[0] - 1)))


@inline_kernel
def _shade_fragment(inputs: ShaderInputs, fragment: _Fragment, ray: Vector) -> Vector:
    """Return linear radiance."""
    if fragment.scene_class == _SKY:
        return _shade_sky(inputs, _normalize_vector(ray))
    light = inputs.light
    normal = fragment.normal
    point_m = add_scaled(inputs.origin_m, ray, fragment.depth_m)
    sky_fraction = 0.72 + 0.28 * normal[2]
    if point_m[2] < 0.6:
        u, v, depth_m = project_point(inputs.overhead_projection, point_m)
        sky_fraction *= 1 - sample_field(inputs.sky_occlusion, u / depth_m, v / depth_m, 0.0) * (1 - point_m[2] / 0.6)
    irradiance = scale_colour(light.ambient, sky_fraction)
    incidence = dot_product(normal, light.sun_direction)
    if incidence > 0 and light.sun[1] > 0:
        bias_m = 0.01 if normal[2] == 1 else 0.07
        visibility = _compute_sun_visibility(inputs, add_scaled(point_m, normal, bias_m))
        irradiance = add_scaled(irradiance, light.sun, incidence * visibility)
    red, green, blue = fragment.albedo
    radiance = (red * red * irradiance[0], green * green * irradiance[1], blue * blue * irradiance[2])
    if fragment.gloss > 0:
        direction = _normalize_vector(ray)
        cosine = -dot_product(direction, normal)
        mirrored = add_scaled(direction, normal, 2 * cosine)
        fresnel = fragment.gloss * (0.05 + 0.5 * (1 - abs(cosine)) ** 4)
        radiance = mix_colours(radiance, _shade_reflection(inputs, mirrored, point_m), fresnel)
        glint = clamp_unit((dot_product(mirrored, light.sun_direction) - 0.985) * 60)
        radiance = add_scaled(radiance, light.sun, fragment.gloss * glint**2)
    return mix_colours(radiance, light.horizon, min(fragment.depth_m * light.haze_per_m, 0.5))


@compile_kernel
def shade_pixels(inputs: ShaderInputs, radiance: Field, depth_m: Field, scene_classes: Bytes, classes: Bytes) -> None:
    """Fill the (H, W, 3) ``radiance`` and three (H, W) images. Each face that a pixel touches is shaded once."""
    numbers = inputs.face_numbers
    for row in range(len(classes)):
        for column in range(classes.shape[1]):
            samples = (
                numbers[2 * row, 2 * column],
                numbers[2 * row, 2 * column + 1],
                numbers[2 * row + 1, 2 * column],
                numbers[2 * row + 1, 2 * column + 1],
            )
            total = (0.0, 0.0, 0.0)
            max_count = 0
            for sample in range(4):
                count = 0
                for other in range(4):
                    if samples[other] == samples[sample]:
                        count += 1 if other >= sample else -4
                if count <= 0:
                    continue
                shift = 0.0 if count == 4 else 0.5
                pixel = (column + shift * ((sample & 1) - 0.5), row + shift * ((sample >> 1) - 0.5), 0.0)
                ray = project_point(inputs.site_from_pixel, pixel)
                fragment = _trace_ray(inputs, samples[sample] - 1, ray, row, column)
                total = add_scaled(total, _shade_fragment(inputs, fragment, ray), count / 4)
                if count > max_count:
                    max_count = count
                    depth_m[row, column] = fragment.depth_m
                    scene_classes[row, column] = fragment.scene_class
                    classes[row, column] = fragment.surface_class
            for channel in range(3):
                radiance[row, column, channel] = total[channel]
