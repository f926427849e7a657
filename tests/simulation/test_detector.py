import itertools
from dataclasses import replace

import numpy as np
import pytest
import shapely
from hypothesis import given, strategies as st

from laneweave.model import BOUNDARY, CROSSING, DIVIDER, Map, MapElement, Window, World
from laneweave.model.pose import build_planar_poses
from laneweave.runtime.errors import InputError
from laneweave.simulation.detector.config import Detector, sample_detector
from laneweave.simulation.fleet import Route, observe_routes
from laneweave.simulation.noise import Noise

ERROR_PARAMETERS = (
    *("ground_error_m", "line_error_m", "view_error_m", "bias_m", "end_error_m", "swing_m", "crossing_error_m"),
    *("rounding_m", "jitter_m", "edge_pull", "slips_per_km", "phantoms_per_km", "confusion", "occluders"),
    *("salience_spread", "score_noise", "unevenness", "attribute_error"),
)
PERFECT = Detector(**dict.fromkeys(ERROR_PARAMETERS, 0), bridging=-50, confidence=30, duplicate_loss=100, reach=100)

#            |  |             a side road, 8 m wide
#  ----------+  +----------   boundaries 0 and 1, y = 6
#  - - - - -      - - - - -   dividers 2 and 3, y = 2
#     >  >  >  >  >  >  #     the route, y = 0, and crossing 5
#  ------------------------   boundary 4, y = -3
STRAIGHT_BOUNDARY = MapElement(BOUNDARY, [[-100, -3], [100, -3]])
STREET = [
    MapElement(BOUNDARY, [[-100, 6], [-4, 6], [-4, 40]]),
    MapElement(BOUNDARY, [[4, 40], [4, 6], [100, 6]]),
    MapElement(DIVIDER, [[-100, 2], [-8, 2]], attributes={"mark": "solid"}),
    MapElement(DIVIDER, [[8, 2], [100, 2]], attributes={"mark": "dashed"}),
    STRAIGHT_BOUNDARY,
    MapElement(CROSSING, [[20, -3], [24, -3], [24, 6], [20, 6], [20, -3]]),
]
ROUTE_X_M = np.linspace(-50, 50, 41)


def simulate_drive(detector, x_m=ROUTE_X_M, *, elements=STREET, seed=0, z_m=0.0):
    """Return a drive with one frame at each ``x_m``, and the true ids of its lines."""
    route = Route(build_planar_poses(np.array(x_m, float), 0, 0, z_m), np.arange(len(x_m)) / 2)
    simulation = observe_routes(World(Map(elements)), [route], detector, np.random.default_rng(seed))
    return simulation.drives[0], simulation.true_ids[0]


def get_site_lines_m(drive):
    return np.split(drive.site_points_m(), drive.lines.offsets[1:-1])


def measure_lateral_errors_m(detector, x_m=ROUTE_X_M, seed=0):
    """Return the (frames, points) errors of the straight boundary, with the points in order of x."""
    drive, _ = simulate_drive(detector, x_m, elements=[STRAIGHT_BOUNDARY], seed=seed)
    return np.array([line_m[line_m[:, 0].argsort(), 1] + 3 for line_m in get_site_lines_m(drive)])


def test_perfect_detector_reports_ground_truth_with_its_ids():
    drive, true_ids = simulate_drive(PERFECT)
    assert sorted(true_ids[drive.lines.frame_ids == 20]) == [0, 1, 2, 3, 4, 5]
    for index, (line_m, true_id) in enumerate(zip(get_site_lines_m(drive), true_ids, strict=True)):
        element = drive.lines.get_element(index)
        expected = STREET[true_id]
        assert (element.category, dict(element.attributes), len(line_m)) == (expected.category, expected.attributes, 20)
        geometry_type = shapely.Polygon if expected.category == CROSSING else shapely.LineString
        assert shapely.distance(shapely.points(line_m), geometry_type(expected.points)).max() < 0.2


@pytest.mark.parametrize("closes_cut_crossings", [True, False])
def test_crossing_at_window_edge_is_closed_only_if_configured(closes_cut_crossings):
    drive, true_ids = simulate_drive(replace(PERFECT, closes_cut_crossings=closes_cut_crossings), [-8])
    outline_m = get_site_lines_m(drive)[true_ids.tolist().index(5)]
    assert np.allclose(outline_m[0], outline_m[-1], atol=0.002) == closes_cut_crossings


def test_bridging_connects_lines_across_side_road_and_gap():
    drive, _ = simulate_drive(replace(PERFECT, bridging=20), [0])
    lengths_and_offsets_m = sorted(
        (round(np.ptp(line_m[:, 0]), -1), round(np.median(line_m[:, 1]))) for line_m in get_site_lines_m(drive)
    )
    assert lengths_and_offsets_m[-3:] == [(60, -3), (60, 2), (60, 6)]
    assert drive.lines.points_m[:, 1].max() < 7


def test_side_road_recall_decreases_with_range():
    detector = replace(PERFECT, bridging=0, range_growth=0.8)

    def measure_recall(x_m):
        drives = [simulate_drive(detector, [x_m], seed=seed)[0] for seed in range(40)]
        return np.mean([drive.lines.points_m[:, 1].max() > 10 for drive in drives])

    assert measure_recall(-25) < measure_recall(0) - 0.1


def test_lateral_error_grows_with_range():
    errors_m = np.vstack([measure_lateral_errors_m(replace(PERFECT, line_error_m=0.3), seed=seed) for seed in range(8)])
    assert errors_m[:, [0, -1]].std() > 1.6 * errors_m[:, 9:11].std()


def test_errors_vary_less_when_vehicle_is_stationary():
    detector = replace(PERFECT, line_error_m=0.3, view_error_m=0.2)
    stationary_std_m, moving_std_m = (
        np.mean([measure_lateral_errors_m(detector, x_m, seed).std(axis=0) for seed in range(8)])
        for x_m in (np.zeros(20), ROUTE_X_M[::2])
    )
    assert stationary_std_m < 0.5 * moving_std_m


def test_ground_error_is_independent_of_pose():
    drive, _ = simulate_drive(replace(PERFECT, ground_error_m=0.5), [-10, 10], elements=[STRAIGHT_BOUNDARY])
    first_y_m, second_y_m = (
        np.interp(np.arange(-15, 16), *line_m[line_m[:, 0].argsort(), :2].T) for line_m in get_site_lines_m(drive)
    )
    assert np.abs(first_y_m + 3).max() > 0.1
    assert np.abs(first_y_m - second_y_m).max() < 0.05


def test_false_lines_have_no_true_id_and_recur():
    drive, true_ids = simulate_drive(replace(PERFECT, phantoms_per_km=100))
    false_lines_m = [line_m for line_m, true_id in zip(get_site_lines_m(drive), true_ids, strict=True) if true_id == -1]
    lines = np.array([shapely.LineString(line_m) for line_m in false_lines_m if np.ptp(line_m[:, :2], 0).max() > 8])
    assert len(lines) > 20
    midpoints = shapely.line_interpolate_point(lines, 0.5, normalized=True)
    assert np.median((shapely.distance(midpoints[:, None], lines) < 0.05).sum(axis=1)) > 5


def test_occluders_shorten_lines():
    def measure_total_length_m(occluder_count):
        drive, _ = simulate_drive(replace(PERFECT, occluders=occluder_count, occlusion_cut=1))
        return sum(shapely.LineString(line_m).length for line_m in get_site_lines_m(drive))

    assert measure_total_length_m(8) < 0.9 * measure_total_length_m(0)


@pytest.mark.parametrize(("z_m", "expected_id"), [(0, 0), (6, 1)])
def test_detector_reports_only_lines_at_vehicle_elevation(z_m, expected_id):
    elements = [MapElement(DIVIDER, [[-50, 2, 0], [50, 2, 0]]), MapElement(DIVIDER, [[0, -50, 6], [0, 50, 6]])]
    drive, true_ids = simulate_drive(PERFECT, [0], elements=elements, z_m=z_m)
    assert true_ids.tolist() == [expected_id]
    assert drive.lines.points_m.shape == (20, 3)
    assert np.allclose(drive.site_points_m()[:, 2], z_m)


def test_detector_reports_only_points_in_field_of_view():
    drive, _ = simulate_drive(replace(PERFECT, window=Window(0, 50, -20, 20, 60)))
    x_m, y_m = drive.lines.points_m.T
    assert np.degrees(np.abs(np.arctan2(y_m, x_m))).max() == pytest.approx(30, abs=1)


def test_min_score_filters_lines():
    drive, _ = simulate_drive(Detector(min_score=0.5))
    assert drive.lines.scores.min() >= 0.5


def test_scores_are_one_when_not_reported():
    drive, _ = simulate_drive(Detector(reports_scores=False))
    assert set(drive.lines.scores) == {1}


def test_queries_limit_low_scoring_lines_per_frame():
    drive, _ = simulate_drive(Detector(min_score=0, queries=30, score_ceiling=0.7))
    assert np.bincount(drive.lines.frame_ids).max() <= 30
    assert drive.lines.scores.min() < 0.05
    assert drive.lines.scores.max() <= 0.7


def test_wrong_attribute_values_come_from_other_elements():
    drive, true_ids = simulate_drive(replace(PERFECT, attribute_error=1))
    marks = {(true_ids[index], attributes["mark"]) for index, attributes in drive.lines.attributes.items()}
    assert marks == {(2, "dashed"), (3, "solid")}


@pytest.mark.parametrize("elements", [[], [MapElement(DIVIDER, [[900, 0], [950, 0]])]])
def test_frames_are_empty_without_nearby_elements(elements):
    drive, true_ids = simulate_drive(Detector(), elements=elements)
    assert (len(drive), len(drive.lines), len(true_ids)) == (41, 0, 0)


def test_detector_preserves_custom_category():
    drive, _ = simulate_drive(PERFECT, [0], elements=[MapElement("stop_line", [[10, -3], [10, 3]])])
    assert drive.lines.categories == ("stop_line",)


categories = st.sampled_from((DIVIDER, BOUNDARY, CROSSING))
polylines = st.lists(st.tuples(st.integers(-30, 30), st.integers(-12, 12)), min_size=2, max_size=6)


@given(st.integers(0, 10**6), st.lists(st.tuples(categories, polylines), max_size=8))
def test_random_detector_returns_valid_lines_for_arbitrary_polylines(seed, extra_lines):
    detector = replace(sample_detector(np.random.default_rng(seed)), slips_per_km=80, phantoms_per_km=80)
    elements = [*STREET, *itertools.starmap(MapElement, extra_lines)]
    drive, true_ids = simulate_drive(detector, ROUTE_X_M[::8], elements=elements, seed=seed)
    window = detector.window
    assert not drive.dropped
    assert len(true_ids) == len(drive.lines)
    assert ((true_ids >= -1) & (true_ids < len(elements))).all()
    assert (drive.lines.points_m >= np.array([window.x_min_m, window.y_min_m]) - 0.001).all()
    assert (drive.lines.points_m <= np.array([window.x_max_m, window.y_max_m]) + 0.001).all()


def test_sample_detector_covers_error_scales_and_output_formats():
    detectors = [sample_detector(np.random.default_rng(seed)) for seed in range(300)]
    errors_m = [detector.line_error_m for detector in detectors]
    assert min(errors_m) < Detector().line_error_m / 5
    assert max(errors_m) > 2 * Detector().line_error_m
    assert {detector.queries for detector in detectors} == {0, 50, 100}
    assert any(detector.window.field_of_view_deg < 180 for detector in detectors)
    assert any(detector.frame_spacing_m == 15 for detector in detectors)
    assert any(not detector.reports_scores for detector in detectors)


@pytest.mark.parametrize(("name", "value"), [("jitter_m", -1), ("flicker", 2), ("rate_hz", np.nan), ("occluders", 1.5)])
def test_detector_rejects_invalid_parameter(name, value):
    with pytest.raises(InputError, match=f"{name} .*, got {value}"):
        Detector(**{name: value})


def test_noise_is_standardized_smooth_and_independent_by_name_and_time():
    noise = Noise(1)
    positions = np.random.default_rng(0).uniform(-1e4, 1e4, (20_000, 2)).view(complex)[:, 0]
    values = noise.sample_complex("a", 0, positions)
    assert (values.real.mean(), values.real.std(), values.imag.std()) == pytest.approx((0, 1, 1), abs=0.03)
    independent = [values.imag, noise.sample_real("b", 0, positions), noise.sample_real("a", 0, positions, 2.0)]
    assert np.abs(np.corrcoef(values.real, independent)[0, 1:]).max() < 0.03
    assert np.corrcoef(values.real, noise.sample_real("a", 0, positions + 0.1))[0, 1] > 0.95
