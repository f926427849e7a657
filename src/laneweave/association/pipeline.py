"""The association stages, in order."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from laneweave.association.candidate_lines import CandidateLines
from laneweave.association.context import VertexContext, compute_context
from laneweave.association.crossings import fuse_crossings
from laneweave.association.drive_subset import DriveSubset, GridOrigin
from laneweave.association.sampling import Observations, sample_detections
from laneweave.association.tracer import trace_lines
from laneweave.model.arrays import concatenate_records


class Evidence(NamedTuple):
    """The result of association. All positions are relative to ``observations.origin_m``."""

    observations: Observations
    candidates: CandidateLines
    context: VertexContext

    def copy_vertices(self) -> Self:
        """Return evidence whose vertices the caller may modify. All other arrays stay shared."""
        return self._replace(candidates=CandidateLines(self.candidates.lines, self.candidates.vertices.copy()))


def build_evidence(subsets: Sequence[DriveSubset], grid_origin: GridOrigin | None = None) -> Evidence:
    """Associate the detections of ``subsets``. ``grid_origin`` defaults to that of the first subset."""
    observations = sample_detections(subsets, grid_origin or GridOrigin.from_subset(subsets[0]))
    traced = trace_lines(observations)
    crossings = fuse_crossings(observations, first_vertex=len(traced.vertices), first_line=len(traced.lines))
    candidates = CandidateLines(
        concatenate_records((traced.lines, crossings.lines)),
        concatenate_records((traced.vertices, crossings.vertices)),
    )
    return Evidence(observations, candidates, compute_context(observations, candidates))
