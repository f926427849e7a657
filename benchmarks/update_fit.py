"""Training of the change network of `merge --prior`. It is `update.py fit`."""

import time
from functools import partial
from itertools import compress

import numpy as np
import shapely
import torch
from torch import nn
from update_scenes import TRAINING_CHANGES, load_or_compute, simulate_training_scene

from laneweave.association.drive_subset import build_drive_subsets
from laneweave.fleet.map_samples import MapSamples
from laneweave.fleet.prior.candidates import (
    CLASSES,
    MIN_EDGE_PROBABILITY,
    find_sections,
    find_unmatched_crossings,
    match_lines,
)
from laneweave.fleet.prior.classifier import DILATIONS, classify_nodes, find_neighbors, pool_section
from laneweave.fleet.prior.evidence import PassObserver
from laneweave.fleet.prior.features import NODE_STRIDE, FeatureExtractor, NodeFeatures, select_nodes
from laneweave.fleet.prior.profiles import BIN_COUNT
from laneweave.model.categories import CROSSING_ID, KNOWN_CATEGORIES
from laneweave.simulation.road_changes import sample_road_changes

SCENE_COUNT = 280
EPOCH_COUNT = 5
IGNORED = -100
UNCHANGED, MOVED, REMOVED, ADDED = range(len(CLASSES))
EXTRA_PRIOR_COUNT = 3
MAX_LINE_DISTANCE_M = 18.0
INPUT_WIDTH = 64
WIDTH = 32
LINES_PER_BATCH = 32
SECTION_WIDTH = 32
SECTION_STEP_COUNT = 300
EASY_LINE_FRACTION = 0.25
"""Of the plainly unchanged lines that an epoch uses, which saves time."""


def label_crossings(labels, label, samples, other):
    """Give ``label`` to the crossings of ``samples`` that ``other`` lacks, and no change to the rest."""
    labels[samples.category_ids == CROSSING_ID] = UNCHANGED
    for candidate in find_unmatched_crossings(CLASSES[label], samples, other, np.ones(len(labels), bool)):
        labels[candidate.rows] = label
    return labels


def label_samples(correspondence, truth, observed_matches):
    """Return the class of each sample of the prior and of the merge, which has ``observed_matches`` in ``truth``."""
    prior = correspondence.prior
    changes = match_lines(prior, truth)
    shifts_m = np.abs(changes.shifts_m)
    prior_labels = np.select((np.isnan(shifts_m), shifts_m > 0.5, shifts_m > 0.2), (REMOVED, MOVED, IGNORED), UNCHANGED)
    truth_labels = label_crossings(np.where(changes.is_new, ADDED, UNCHANGED), ADDED, truth, prior)
    distances_m, matches = observed_matches
    is_added = np.isfinite(distances_m) & (truth_labels[matches] == ADDED)
    observed_labels = np.select((is_added & (distances_m < 1.2), is_added), (ADDED, IGNORED), UNCHANGED)
    return label_crossings(prior_labels, REMOVED, prior, truth), observed_labels


def extract_lines(scene, seed):
    """Return the features and labels of each line, for the scene's prior and for the changed lines of other priors.

    Editing the true map gives a prior with new moves and additions, at no cost for simulating or merging.
    """
    rng = np.random.default_rng([seed, 1])
    routes_m = [drive.site_from_ego[:, :2, 3] for drive in scene.drives]
    route = shapely.multipoints(np.vstack(routes_m))
    shapely.prepare(route)
    observer = PassObserver(build_drive_subsets(scene.drives))

    def sample_nearby(elements):
        lines = [shapely.LineString(element.points) for element in elements]
        is_near = shapely.dwithin(route, lines, MAX_LINE_DISTANCE_M)
        return MapSamples.from_elements(list(compress(elements, is_near)), KNOWN_CATEGORIES)

    truth = sample_nearby(scene.new_elements)
    observed = sample_nearby(scene.merged.elements)
    if not truth.elements:
        return []
    observed_matches = observed.match_samples(truth, 2.0)
    priors = [scene.old_elements]
    for _ in range(EXTRA_PRIOR_COUNT):
        distribution = TRAINING_CHANGES._replace(kinds=("moved", "removed"), taper_m=rng.uniform(1, 10))
        priors.append(sample_road_changes(truth.elements, routes_m, rng, distribution).new_elements)
    lines = []
    for prior in priors:
        correspondence = match_lines(sample_nearby(prior), observed)
        extractor = FeatureExtractor(correspondence, observer)
        masks = (np.ones(len(correspondence.shifts_m), bool), correspondence.is_new)
        label_arrays = label_samples(correspondence, truth, observed_matches)
        for samples, mask, labels in zip(correspondence[:2], masks, label_arrays, strict=True):
            nodes = select_nodes(samples, samples.find_elements(mask if prior is priors[0] else mask & (labels > 0)))
            evidence = observer.measure_lines(samples, nodes)
            nodes = nodes[evidence.pass_counts[nodes] > 0]
            if len(nodes):
                node_labels = np.where(evidence.pass_counts[nodes] > 1, labels[nodes], IGNORED)
                lines += split_lines(extractor.extract_features(samples, nodes, evidence), node_labels)
    return [(features, labels) for features, labels in lines if (labels != IGNORED).any()]


def split_lines(features, labels):
    starts = np.flatnonzero(np.diff(features.element_indices)) + 1
    columns = [np.split(values, starts) for values in (*features, labels)]
    return [(NodeFeatures(*values), line_labels) for *values, line_labels in zip(*columns, strict=True)]


def load_lines(data_directory, cache_directory, seed):
    """Return ``extract_lines`` of one training scene."""
    simulate_scene = partial(simulate_training_scene, data_directory, seed)
    return load_or_compute(
        cache_directory / f"lines-{seed}.pickle",
        lambda: extract_lines(load_or_compute(cache_directory / f"scene-{seed}.pickle", simulate_scene), seed),
    )


class ChangeNetwork(nn.Module):
    """The trainable form of ``classifier.compute_node_logits``."""

    def __init__(self, input_count):
        super().__init__()
        self.input = nn.Linear(input_count, INPUT_WIDTH)
        self.embedding = nn.Linear(INPUT_WIDTH, WIDTH)
        self.blocks = nn.ModuleList(nn.Linear(3 * WIDTH, WIDTH) for _ in DILATIONS)
        self.projections = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in DILATIONS)
        self.output = nn.Linear(WIDTH, len(CLASSES))

    def forward(self, inputs, element_indices):
        states = self.embedding(self.input(inputs).relu())
        for block, projection, dilation in zip(self.blocks, self.projections, DILATIONS, strict=True):
            padded = nn.functional.pad(states, (0, 0, 0, 1))
            before, after = (
                padded.index_select(0, torch.from_numpy(rows)) for rows in find_neighbors(element_indices, dilation)
            )
            differences = (after - before).relu()
            merged = torch.cat((states, after - differences, before + differences), dim=1)
            states = states + projection(block(merged).relu())
        return self.output(states)


def build_batch(lines, rng):
    """Return the inputs, the line indices and the labels of ``lines``, each in a random direction."""
    inputs = [features.build_inputs(is_reversed=rng.random() < 0.5) for features, _ in lines]
    line_indices = np.repeat(np.arange(len(lines)), list(map(len, inputs)))
    labels = np.concatenate([labels for _, labels in lines])
    return torch.from_numpy(np.concatenate(inputs)), line_indices, torch.from_numpy(labels)


def is_plainly_unchanged(features, labels):
    """Return whether a line is unchanged, and the passes detect nearly all of it within a bin of its position."""
    is_confirmed = (features.profiles[:, 0, BIN_COUNT // 2] > 0.4) & (features.profiles[:, 5, BIN_COUNT // 2] > 0.5)
    return (labels <= UNCHANGED).all() and (is_confirmed | (labels == IGNORED)).mean() > 0.85


def train_network(lines, epoch_count, weight_decay=0.1):
    """Return the parameters by name."""
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    network = ChangeNetwork(build_batch(lines[:1], rng)[0].shape[1])
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=weight_decay, fused=True)
    is_easy = np.array([is_plainly_unchanged(*line) for line in lines])
    easy_count = round(EASY_LINE_FRACTION * is_easy.sum())
    batch_count = int((~is_easy).sum() + easy_count) // LINES_PER_BATCH
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, epoch_count * batch_count, pct_start=0.1)
    for epoch in range(epoch_count):
        losses = []
        selected = np.append(np.flatnonzero(~is_easy), rng.choice(np.flatnonzero(is_easy), easy_count, replace=False))
        for indices in np.array_split(rng.permutation(selected), batch_count):
            inputs, line_indices, labels = build_batch([lines[index] for index in indices], rng)
            loss = nn.functional.cross_entropy(network(inputs, line_indices), labels)
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            losses.append(loss.item())
        print(f"epoch {epoch + 1}: loss {np.mean(losses):.4f}, {time.process_time():.0f} CPU seconds", flush=True)
    return {name: values.numpy() for name, values in network.state_dict().items()}


def iterate_sections(weights, lines):
    """Yield the input and the label of each section that the node network marks, except on another kind of change."""
    for start in range(0, len(lines), LINES_PER_BATCH):
        batch = lines[start : start + LINES_PER_BATCH]
        counts = [len(labels) for _, labels in batch]
        features = NodeFeatures(*map(np.concatenate, zip(*(features for features, _ in batch), strict=True)))
        features = features._replace(element_indices=np.repeat(np.arange(len(batch)), counts))
        probability_arrays = np.split(classify_nodes(weights, features), np.cumsum(counts)[:-1])
        for (line, labels), probabilities in zip(batch, probability_arrays, strict=True):
            is_marked = (probabilities >= MIN_EDGE_PROBABILITY) & (labels != IGNORED)[:, None]
            nodes = np.repeat(np.arange(len(labels)), NODE_STRIDE)
            for label in (label for label in (MOVED, REMOVED, ADDED) if is_marked[:, label].any()):
                for section in find_sections(nodes, is_marked[nodes, label]):
                    is_change = np.mean(labels[section] == label) >= 0.5
                    if is_change or np.mean(labels[section] == UNCHANGED) > 0.7:
                        mask = np.isin(np.arange(len(labels)), section)
                        yield pool_section(CLASSES[label], line.unsigned, probabilities, mask), is_change


def train_section_network(sections, penalty=1e-3):
    """Return the parameters by name. The standardization of the inputs is folded into the first layer."""
    torch.manual_seed(0)
    inputs, labels = (torch.tensor(np.array(column), dtype=torch.float32) for column in zip(*sections, strict=True))
    means = inputs.mean(dim=0)
    stds = inputs.std(dim=0) + 0.05
    network = nn.Sequential(nn.Linear(len(means), SECTION_WIDTH), nn.ReLU(), nn.Linear(SECTION_WIDTH, 1))
    optimizer = torch.optim.Adam(network.parameters(), 1e-2, weight_decay=penalty)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, SECTION_STEP_COUNT)
    inputs = (inputs - means) / stds
    for _ in range(SECTION_STEP_COUNT):
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(network(inputs)[:, 0], labels).backward()
        optimizer.step()
        schedule.step()
    parameters = network.state_dict()
    parameters["0.weight"] /= stds
    parameters["0.bias"] -= parameters["0.weight"] @ means
    return {f"section.{name}": values.numpy() for name, values in parameters.items()}


def fit_classifier(data_directory, cache_directory):
    """Return the parameters of both networks. Each step's result is kept in ``cache_directory``."""
    lines = [line for seed in range(SCENE_COUNT) for line in load_lines(data_directory, cache_directory, seed)]
    weights = load_or_compute(cache_directory / "node-network.pickle", lambda: train_network(lines, EPOCH_COUNT))
    sections = load_or_compute(cache_directory / "sections.pickle", lambda: list(iterate_sections(weights, lines)))
    return weights | train_section_network(sections)
