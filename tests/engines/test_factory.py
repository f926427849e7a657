"""Engine creation, and the contract of ``MergeEngine``."""

import os
import pickle
import shutil

import pytest
from engines.scenes import STREET, assert_map_matches, build_poses_along_x, observe_scene

import laneweave as lw
from laneweave.association.drive_subset import GridOrigin, build_drive_subsets
from laneweave.association.pipeline import build_evidence
from laneweave.engines.base import EngineConfig
from laneweave.engines.factory import create_engine, get_cached_engine, requires_sequential_jobs
from laneweave.engines.learned.weights import DEFAULT_WEIGHTS_PATH, load_default_weights


def serialize_evidence(evidence):
    return [array.tobytes() for array in (evidence.observations.samples, *evidence.candidates, *evidence.context)]


def test_merge_subsets_does_not_modify_shared_evidence(engine_name):
    subsets = build_drive_subsets(
        [lw.Drive.from_frames(observe_scene(STREET, build_poses_along_x(0, 120), noise_m=0.2))]
    )
    grid_origin = GridOrigin.from_subset(subsets[0])
    evidence = build_evidence(subsets, grid_origin)
    snapshot = serialize_evidence(evidence)
    engine = create_engine(engine_name)
    actual = engine.merge_subsets(subsets, grid_origin, evidence).elements
    expected = engine.merge_subsets(subsets, grid_origin).elements
    assert serialize_evidence(evidence) == snapshot
    assert len(actual) == len(STREET)
    assert [element.points.tolist() for element in actual] == [element.points.tolist() for element in expected]


@pytest.mark.parametrize(
    "get_model",
    [lambda: DEFAULT_WEIGHTS_PATH, lambda: str(DEFAULT_WEIGHTS_PATH), load_default_weights],
    ids=["path", "string", "loaded weights"],
)
def test_learned_engine_accepts_model(get_model):
    assert_map_matches(lw.merge(observe_scene(STREET, build_poses_along_x(0, 120)), model=get_model()), STREET)


@pytest.mark.parametrize(
    ("name", "get_model", "message"),
    [
        ("magic", lambda: None, "no engine 'magic'.*learned, geometric, llm"),
        ("geometric", lambda: DEFAULT_WEIGHTS_PATH, "takes no model"),
        ("learned", lambda: DEFAULT_WEIGHTS_PATH.parent, "add --engine llm"),
        ("learned", object, "got object"),
        ("llm", load_default_weights, "MergerWeights"),
    ],
)
def test_create_engine_rejects_unsuitable_arguments(name, get_model, message):
    with pytest.raises(lw.InputError, match=message):
        create_engine(name, get_model())


def test_get_cached_engine_reloads_only_when_model_file_changes(tmp_path):
    path = shutil.copy(DEFAULT_WEIGHTS_PATH, tmp_path)
    config = EngineConfig("learned", path)
    engine = get_cached_engine(config)
    assert get_cached_engine(pickle.loads(pickle.dumps(config))) is engine
    os.utime(path, (0, 0))
    assert get_cached_engine(config) is not engine


@pytest.mark.parametrize(("name", "expected"), [("learned", False), ("geometric", False), ("llm", True)])
def test_requires_sequential_jobs_holds_only_for_llm_engine(name, expected):
    assert requires_sequential_jobs(EngineConfig(name)) is expected
