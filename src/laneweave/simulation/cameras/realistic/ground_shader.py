"""The colour and class of a point on the ground."""

import math

from laneweave.geometry.jit import inline_kernel
from laneweave.simulation.cameras.ground import CELL_M, Field
from laneweave.simulation.cameras.realistic.appearance import GroundMaterials, Surface
from laneweave.simulation.cameras.realistic.rasterizer import Vector
from laneweave.simulation.cameras.realistic.terrain import INDEX_CELL_M, Terrain
from laneweave.simulation.cameras.realistic.textures import VARIANT_COUNT, Atlas, Texture, sample_texture
from laneweave.simulation.cameras.surfaces import PAVEMENT, ROAD, TERRAIN, clamp_unit, mix_colours, scale_colour

_GRASS = int(Texture.GRASS)
_FAR_M = 20.0
_STRIP_M = 3.3
_DAMAGE_TILES_PER_M = 1 / 15


@inline_kernel
def sample_field(field: Field, u: float, v: float, default: float) -> float:
    """Interpolate a field bilinearly at column ``u`` and row ``v``. Return ``default`` outside it."""
    if not (0 <= u < field.shape[1] - 1 and 0 <= v < field.shape[0] - 1):
        return default
    column = int(u)
    row = int(v)
    low = field[row, column] + (field[row, column + 1] - field[row, column]) * (u - column)
    high = field[row + 1, column] + (field[row + 1, column + 1] - field[row + 1, column]) * (u - column)
    return low + (high - low) * (v - row)


@inline_kernel
def is_off_road(terrain: Terrain, x_m: float, y_m: float) -> bool:
    """Whether a point lies on the raised plane. The margin is covered by the kerb stones."""
    u = (x_m - terrain.x_m) * (1 / CELL_M)
    return sample_field(terrain.road_distances_m, u, (y_m - terrain.y_m) * (1 / CELL_M), 1.0) > 0.05


@inline_kernel
def _get_kerb_coordinates_m(terrain: Terrain, x_m: float, y_m: float) -> tuple[float, float, float]:
    """Return the position along and across the nearest kerb segment, and the distance to it."""
    column = int((x_m - terrain.x_m) * (1 / INDEX_CELL_M) + 0.5)
    row = int((y_m - terrain.y_m) * (1 / INDEX_CELL_M) + 0.5)
    size = len(terrain.kerb_indices)
    index = terrain.kerb_indices[row, column] if 0 <= row < size and 0 <= column < size else -1
    if index < 0:
        return x_m, y_m, _FAR_M
    segments = terrain.kerb_segments
    dx_m = x_m - segments[index, 0]
    dy_m = y_m - segments[index, 1]
    along_m = dx_m * segments[index, 2] + dy_m * segments[index, 3]
    lateral_m = dy_m * segments[index, 2] - dx_m * segments[index, 3]
    overshoot_m = max(-along_m, along_m - segments[index, 4], 0.0)
    return along_m + segments[index, 5], lateral_m, math.sqrt(lateral_m**2 + overshoot_m**2)


@inline_kernel
def _sample_surface(atlas: Atlas, surface: Surface, u_m: float, v_m: float, footprint_m: float) -> Vector:
    scale = surface.tiles_per_m
    red, green, blue, _ = sample_texture(atlas, surface.texture, u_m * scale, v_m * scale, footprint_m * scale)
    gains = mix_colours((1.0, 1.0, 1.0), (red, green, blue), surface.contrast)
    return surface.colour[0] * gains[0], surface.colour[1] * gains[1], surface.colour[2] * gains[2]


@inline_kernel
def _compute_road_gain(
    atlas: Atlas, materials: GroundMaterials, point_m: Vector, kerb_m: Vector, footprint_m: float
) -> float:
    """Return the effect of damage, tyre tracks, paving strips and dirt along the kerb."""
    along_m, lateral_m, distance_m = kerb_m
    scale = _DAMAGE_TILES_PER_M
    crack, repair, seam, _ = sample_texture(
        atlas, materials.damage_texture, point_m[0] * scale, point_m[1] * scale, footprint_m * scale * 0.6
    )
    gain = 1 + materials.cracks * (crack - 1) + materials.repairs * (repair - 1) + materials.seams * (seam - 1)
    track = sample_texture(atlas, materials.noise_texture, along_m * 0.004, lateral_m * 0.11, footprint_m * 0.1)[1]
    gain += materials.tyre_tracks * (track - 1) * clamp_unit((11 - distance_m) * 0.3)
    gain += materials.strip_contrast * (int(min(distance_m, 8.0) / _STRIP_M + 0.3) * 0.618 % 1 - 0.5)
    return gain * (1 - materials.kerb_dirt * clamp_unit(1 - distance_m * 1.6) * track**3)


@inline_kernel
def shade_ground(
    atlas: Atlas,
    terrain: Terrain,
    materials: GroundMaterials,
    point_m: Vector,
    footprint_m: float,
    paint_coverage: tuple[float, float],
) -> tuple[Vector, int]:
    """Return the gamma-encoded albedo and the index in ``SCENE_CLASSES``, which ignores paint.

    ``paint_coverage`` holds the fractions of the pixel under white and under yellow trapezoids.
    """
    x_m, y_m, z_m = point_m
    kerb_m = _get_kerb_coordinates_m(terrain, x_m, y_m)
    u_m, v_m, distance_m = kerb_m
    noise = sample_texture(atlas, materials.noise_texture, x_m * 0.035, y_m * 0.035, footprint_m * 0.035)
    is_road = z_m == 0
    if is_road:
        surface = materials.gutter if distance_m < materials.gutter_m else materials.road
    elif distance_m < materials.verge_m:
        surface = materials.verge
    else:
        surface = materials.pavement if distance_m < materials.pavement_m else materials.hinterland
    is_grass = surface.texture // VARIANT_COUNT == _GRASS
    if is_grass or distance_m > (materials.gutter_m if is_road else materials.pavement_m):
        u_m, v_m = x_m, y_m
    colour = _sample_surface(atlas, surface, u_m, v_m, footprint_m)
    colour = scale_colour(colour, 1 + materials.mottling * (0.7 * noise[1] + 0.5 * noise[2] - 1.2))
    if not is_road:
        return colour, TERRAIN if is_grass else PAVEMENT
    white, yellow = paint_coverage
    if white + yellow > 0:
        flaking = sample_texture(atlas, materials.noise_texture, x_m * 0.4, y_m * 0.4, footprint_m * 0.4)[2]
        wear = materials.paint_wear * (0.2 + 0.65 * clamp_unit(5 * (flaking + noise[0] - 2) + 0.15))
        paint = mix_colours(materials.white, materials.yellow, yellow / (white + yellow))
        colour = mix_colours(colour, paint, math.sqrt(white + yellow) * (1 - wear))
    return scale_colour(colour, _compute_road_gain(atlas, materials, point_m, kerb_m, footprint_m)), ROAD
