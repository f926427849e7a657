"""The three networks of the learned engine, and their export to ONNX.

Model files store the attribute names as ``state_dict`` keys, and the ``forward`` parameters as ONNX input names.
"""

import logging
import warnings

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

from laneweave.engines.learned.features import (
    DILATIONS,
    JOIN_FEATURE_COUNT,
    LINE_FEATURE_COUNT,
    NEIGHBOR_SLOTS,
    VERTEX_FEATURE_COUNT,
)
from laneweave.engines.learned.weights import JOIN_NETWORK, LINE_NETWORK, VERTEX_NETWORK

WIDTH = 48
MESSAGE_WIDTH = 8


def _build_mlp(in_features: int, hidden_features: int, out_features: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(in_features, hidden_features), nn.ReLU(), nn.Linear(hidden_features, out_features))


class VertexNetwork(nn.Module):
    """Residual dilated convolutions along each candidate line, with one round of message passing between neighbours.

    Neighbours are gathered by index, so any number of open and closed lines form one flat batch without padding.
    """

    def __init__(self) -> None:
        super().__init__()
        self.read = nn.Linear(VERTEX_FEATURE_COUNT, WIDTH)  # Input projection.
        self.look_along = nn.ModuleList(_build_mlp(3 * WIDTH, WIDTH, WIDTH) for _ in range(len(DILATIONS) + 1))
        self.tell = nn.Linear(WIDTH, 2 * MESSAGE_WIDTH)  # Messages to parallel and to antiparallel neighbours.
        self.listen = _build_mlp(WIDTH + NEIGHBOR_SLOTS * MESSAGE_WIDTH, WIDTH, WIDTH)  # Update from the messages.
        self.answer = nn.Linear(WIDTH, 6)  # Output head.

    def forward(self, features: Tensor, along: Tensor, beside: Tensor) -> tuple[Tensor, Tensor]:
        """Map ``VertexInputs`` to (N, 6) outputs and (N, WIDTH) embeddings. ``learned.engine`` names the columns."""
        hidden = self.read(features).relu()
        for level, block in enumerate(self.look_along):
            hidden = hidden + block(embedding(along[level % len(DILATIONS)], hidden).flatten(1))
            if level == 2:
                messages = embedding(beside, self.tell(hidden).reshape(-1, MESSAGE_WIDTH)).flatten(1)
                hidden = hidden + self.listen(torch.cat((hidden, messages), dim=1))
        hidden = nn.functional.layer_norm(hidden, (WIDTH,))
        return self.answer(hidden), hidden


class JoinNetwork(nn.Module):
    """A Siamese classifier of whether two endpoints belong to one line."""

    def __init__(self) -> None:
        super().__init__()
        self.read = _build_mlp(WIDTH + JOIN_FEATURE_COUNT, 64, 64)  # Endpoint encoder.
        self.answer = _build_mlp(128, 64, 1)  # Output head.

    def forward(self, features: Tensor) -> Tensor:
        """Map the result of ``build_join_features`` to (J,) logits that are symmetric in the two endpoints."""
        hidden = self.read(features)
        return self.answer(torch.cat((hidden[:, 0] + hidden[:, 1], hidden[:, 0] * hidden[:, 1]), dim=1))[:, 0]


class LineNetwork(nn.Module):
    """Scores a joined line."""

    def __init__(self) -> None:
        super().__init__()
        self.answer = nn.Sequential(_build_mlp(2 * WIDTH + LINE_FEATURE_COUNT, 64, 64), nn.ReLU(), nn.Linear(64, 2))

    def forward(self, features: Tensor) -> Tensor:
        """Map the result of ``build_line_features`` to (L, 2) logits of the targets of ``compute_line_targets``."""
        return self.answer(features)


def build_networks() -> nn.ModuleDict:
    """Return the three untrained networks by name."""
    return nn.ModuleDict({VERTEX_NETWORK: VertexNetwork(), JOIN_NETWORK: JoinNetwork(), LINE_NETWORK: LineNetwork()})


def export_to_onnx(network: nn.Module, network_name: str) -> bytes:
    """Return ``network`` as a serialized ONNX model that accepts any number of rows."""
    inputs = _build_dummy_inputs(network_name)
    rows = torch.export.Dim("rows")
    shapes = {name: {1 if name == "along" else 0: rows} for name in inputs}
    # The exporter warns about optional packages and its own internals, which a user cannot act on.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            network.eval(), kwargs=inputs, dynamic_shapes=shapes, opset_version=18, dynamo=True, verbose=False
        )
    assert program is not None
    model = program.model_proto
    # The metadata holds stack traces, and thus file paths of the training machine.
    for proto in (model.graph, *model.graph.node, *model.graph.value_info, *model.graph.input, *model.graph.output):
        del proto.metadata_props[:]
    return model.SerializeToString()


def _build_dummy_inputs(network_name: str) -> dict[str, Tensor]:
    row_count = 7  # The exporter treats a dimension of 0 or 1 as constant.
    if network_name == JOIN_NETWORK:
        return {"features": torch.zeros(row_count, 2, WIDTH + JOIN_FEATURE_COUNT)}
    if network_name == LINE_NETWORK:
        return {"features": torch.zeros(row_count, 2 * WIDTH + LINE_FEATURE_COUNT)}
    return {
        "features": torch.zeros(row_count, VERTEX_FEATURE_COUNT),
        "along": torch.zeros(len(DILATIONS), row_count, 3, dtype=torch.int64),
        "beside": torch.zeros(row_count, NEIGHBOR_SLOTS, dtype=torch.int64),
    }
