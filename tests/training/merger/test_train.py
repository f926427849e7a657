import numpy as np
import pytest
import torch

import laneweave as lw
from laneweave.association.drive_subset import build_drive_subsets
from laneweave.association.pipeline import build_evidence
from laneweave.engines.learned.features import build_vertex_inputs
from laneweave.engines.learned.weights import (
    DEFAULT_WEIGHTS_PATH,
    JOIN_NETWORK,
    NETWORK_NAMES,
    VERTEX_NETWORK,
    MergerWeights,
    load_default_weights,
)
from laneweave.training.merger.examples import build_example
from laneweave.training.merger.network import build_networks
from laneweave.training.merger.train import collate_examples, compute_vertex_loss
from laneweave.training.scenes import TrainingScene


@pytest.fixture(scope="module")
def simulation():
    return lw.simulate(drives=3, seed=5, detector=lw.Detector())


@pytest.fixture(scope="module")
def default_networks():
    networks = build_networks()
    networks.load_state_dict({key: torch.tensor(values) for key, values in load_default_weights().parameters.items()})
    return networks


@pytest.mark.parametrize("name", NETWORK_NAMES)
def test_default_onnx_graph_matches_pytorch_network(simulation, default_networks, name):
    weights = load_default_weights()
    if name == VERTEX_NETWORK:
        inputs = build_vertex_inputs(build_evidence(build_drive_subsets(simulation.drives)))._asdict()
    else:
        example = build_example(name, TrainingScene(simulation.drives, simulation.truth), weights)
        inputs = {"features": example["features"]}
    outputs = default_networks[name](**{key: torch.from_numpy(values) for key, values in inputs.items()})
    expected = outputs[0] if name == VERTEX_NETWORK else outputs
    np.testing.assert_allclose(weights.run_network(name, **inputs)[0], expected.detach(), atol=2e-3)


def test_batch_loss_equals_weighted_mean_of_scene_losses(simulation, default_networks):
    examples = [
        build_example(VERTEX_NETWORK, TrainingScene([drive], truth), None)
        for drive, truth in zip(simulation.drives, simulation.drive_truths, strict=True)
    ]
    network = default_networks[VERTEX_NETWORK]
    scene_losses = [compute_vertex_loss(network, collate_examples([example], "cpu")).item() for example in examples]
    expected = np.average(scene_losses, weights=[len(example["targets"]) for example in examples])
    assert compute_vertex_loss(network, collate_examples(examples, "cpu")).item() == pytest.approx(expected, rel=1e-4)


def test_default_weights_are_small_trained_on_simulation_and_free_of_paths():
    weights = load_default_weights()
    assert DEFAULT_WEIGHTS_PATH.stat().st_size < 16e6
    assert '"source": "mixed"' in weights.recipe
    assert '"fine_tuned": false' in weights.recipe
    assert b".py" not in b"".join(weights.graphs.values())


def test_train_command_writes_usable_model(run, tmp_path, simulation):
    status, _, stderr = run("train", "merger", "-o", tmp_path / "m.npz", "--scenes", 10, "--epochs", 40)
    assert status == 0, stderr
    assert [path.name for path in tmp_path.iterdir()] == ["m.npz"]
    map_ = lw.merge(simulation.drives, model=tmp_path / "m.npz")
    assert lw.evaluate(map_, simulation.truth).overall.length_f1 > 60


def test_fine_tuning_lowers_scores_of_category_absent_from_truth(tmp_path, simulation):
    truth = lw.Map([element for element in simulation.truth.elements if element.category != "ped_crossing"])
    lw.train_merger(tmp_path / "m.npz", drives=simulation.drives, truth=truth, scenes=8, epochs=120)

    def sum_crossing_scores(model):
        elements = lw.merge(simulation.drives[0], model=model).elements
        return sum(element.score for element in elements if element.category == "ped_crossing")

    assert sum_crossing_scores(tmp_path / "m.npz") < 0.5 * sum_crossing_scores(None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--truth", "somewhere"], "needs both drives (--drives) and truth (--truth)"),
        (["--preset", "wild"], "no preset 'wild'"),
        (["--scenes", "0"], "scenes (--scenes) must be from 1 to 100,000, got 0"),
        (["--epochs", "0"], "epochs (--epochs) must be at least 1, got 0"),
        (["--seed", "-1"], "seed (--seed) must be from 0"),
        (["--device", "abacus"], "cannot use the device 'abacus'"),
    ],
)
def test_train_command_rejects_invalid_option(run, tmp_path, options, message):
    status, _, stderr = run("train", "merger", "-o", tmp_path / "m.npz", *options)
    assert (status, list(tmp_path.iterdir())) == (1, [])
    assert message in stderr


def write_model_with_wrong_inputs(path):
    graphs = load_default_weights().graphs
    MergerWeights({**graphs, VERTEX_NETWORK: graphs[JOIN_NETWORK]}).write_file(path)


@pytest.mark.parametrize(
    ("write_model", "message"),
    [
        (lambda path: path.write_bytes(DEFAULT_WEIGHTS_PATH.read_bytes()[:5000]), "as a model"),
        (lambda path: np.savez(path, format_version=99), "got 99: upgrade"),
        (lambda path: np.savez(path, format_version=np.array([print], object)), "allow_pickle"),
        (lambda path: MergerWeights(dict.fromkeys(NETWORK_NAMES, b"not ONNX")).write_file(path), "do not load"),
        (write_model_with_wrong_inputs, "stations network does not run"),
    ],
    ids=["truncated", "newer format", "pickled", "invalid graphs", "wrong inputs"],
)
def test_merge_rejects_invalid_model_file(tmp_path, simulation, write_model, message):
    write_model(tmp_path / "m.npz")
    with pytest.raises(lw.InputError, match=message):
        lw.merge(simulation.drives, model=tmp_path / "m.npz")
