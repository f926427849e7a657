"""The parts of a map that drives observed."""

from collections.abc import Callable, Sequence

from laneweave.association.drive_subset import build_drive_subsets
from laneweave.fleet.map_samples import MapSamples
from laneweave.fleet.prior.evidence import PassObserver
from laneweave.model import Drive, Window
from laneweave.model.arrays import Bools


def create_visibility_test(drives: Sequence[Drive], window: Window | None = None) -> Callable[[MapSamples], Bools]:
    """Return a function that says which samples, in the frame of ``drives``, any of those could have detected.

    That takes a pass at the sample's level, with a detector that reports its category at that range.
    """
    observer = PassObserver(build_drive_subsets(drives, window))
    return lambda samples: observer.measure_lines(samples).pass_counts > 0
