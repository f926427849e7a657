"""The keys of every ``dropped`` mapping."""

from enum import StrEnum


class DropReason(StrEnum):
    """Why input was left out of a result.

    Each value completes the message ``Dropped <value>: <count>``. Stores persist the values and callers compare them
    with strings, so they must not change. A reason that quotes user input, such as a split's name, is a plain string.
    """

    # Detected lines
    NON_FINITE_LINES = "lines with NaN or infinity"
    SINGLE_POINT_LINES = "lines with fewer than two points"
    OUT_OF_RANGE_LINES = "lines with a point over 500 m from the vehicle"
    ZERO_LENGTH_LINES = "lines with no length"
    OVERLONG_LINES = "lines over 5000 m long"
    LOW_SCORE_LINES = "lines scored under 30% of their drive's usual best"
    UNCONFIRMED_LINES = "lines that other frames did not confirm, or too short or unsure to keep"
    UNCONFIRMED_POINTS = "points that other frames did not confirm"
    LOW_SCORE_POINTS = "points scored under 30% of their drive's usual best"
    UNLOCATED_CROSSINGS = "crossings seen only from poses that stay over 2 m uncertain after alignment"

    # Files, drives and frames
    FILES_WITHOUT_DETECTIONS = "files that hold no detections"
    FRAMES_WITHOUT_POSE = "frames with no pose"
    FAILED_FRAMES = "frames in which the detector failed"
    CORRUPT_SENTENCES = "NMEA sentences that are corrupt"
    TRACK_POINTS_WITHOUT_TIME = "GPX track points with no time"
    DRIVES_WITHOUT_POSE = "drives with no pose"
    DUPLICATE_DRIVES = "drives that were already there"
    POSE_JUMP_FRAMES = "frames with an isolated pose jump"
    REFUSED_DRIVES = "drives whose frames contradict each other or their motion"
    REDUNDANT_FRAMES = "frames of places that other passes already cover"
    MISFIT_FRAMES = "frames that are not aligned, where aligned passes cover the ground"
    REFUSED_FRAMES = "frames of drives that match the others only if mirrored or moved by over 15 m"
    DUPLICATE_FRAMES = "frames that are copies of another drive's"
    DRIVES_OF_OTHER_SITES = "drives of other sites"
    DRIVES_OF_OTHER_MAPS = "drives that belong to another map"
    TRUTHS_OF_OTHER_MAPS = "truth maps that belong to another map"

    # The llm engine
    PROMPT_TOKEN_LIMIT = "pieces of lines past a tile's limit of prompt tokens"
    COMPLETION_TOKEN_LIMIT = "the rest of the answer, in tiles that hit the limit of answer tokens"
    UNSUPPORTED_GENERATED_LINES = "lines of the model's that no frame saw"
    UNUSED_DETECTIONS = "lines that the model drew nothing along"

    # Lanes and map differences
    HIGH_CURVATURE_LINKS = "driven links that turn too tightly for a lane"
    UNDIRECTED_LANES = "lanes whose direction is unknown"
    UNOBSERVED_DIFFERENCES = "differences that the drives could not have observed"
    UNCONFIRMED_DIFFERENCES = "differences that the newer passes do not bear out"

    # Labels
    FRAMES_OUTSIDE_MAP = "frames whose window the map does not cover"
    FRAMES_BEFORE_CHANGE = "frames recorded before a road change in their window"
    UNLABELED_CAMERA_FRAMES = "camera frames with no labelled frame of the same token or time"

    # Camera logs
    UNLISTED_IMAGE_DIRECTORIES = "picture folders that rig.json does not name"
    CAMERAS_WITHOUT_IMAGES = "cameras with no picture in a log"
    FRAMES_WITH_MISSING_IMAGE = "frames with a missing picture"
    LOGS_WITHOUT_FRAMES = "logs with no frame left"
    LOGS_WITHOUT_CAMERAS = "logs with no sensors/cameras folder"
    FRAMES_OVERLAPPING_VALIDATION = "training frames that overlap validation ground"

    # Ground truth maps
    DEGENERATE_WAYS = "ways with a missing node or fewer than two"
    INCOMPLETE_LANELETS = "lanelets without one left and one right side"
    DEGENERATE_POLYGONS = "polygons with fewer than three nodes"
    DEGENERATE_DIVIDERS = "dividers with fewer than two nodes"
    SMALL_CROSSINGS = "crossings under 1 m²"

    # Maps from other tools. The reasons of Lanelet2 are followed by the types in parentheses.
    NON_VEHICLE_LANELETS = "lanelets that are not lanes for vehicles"
    UNKNOWN_LANELETS = "lanelets of an unknown subtype that continue no road"
    UNREAD_WAYS = "ways that are neither lane sides nor map elements"
    UNREAD_RELATIONS = "areas, and regulatory elements other than lights, signs and stop lines"
    POINT_FEATURES = "point features with no category, or with that of a line"
    BINARY_VALUES = "binary values in added columns"
    DANGLING_LANE_LINKS = "links to lanes that are not in the file"
    ORPHAN_LANE_SIDES = "sides of lanes that are not in the file"
    INCOMPLETE_LANES = "lanes of which a crop has left only a part"
    LINKS_OF_REVERSED_LANES = "links that a reversed lane had in its old direction"

    def __repr__(self) -> str:
        # A ``dropped`` mapping prints the same whether it was computed or read from a store.
        return repr(self.value)


INVALID_LINE_REASONS = (
    DropReason.NON_FINITE_LINES,
    DropReason.SINGLE_POINT_LINES,
    DropReason.OUT_OF_RANGE_LINES,
    DropReason.ZERO_LENGTH_LINES,
    DropReason.OVERLONG_LINES,
)
"""The reasons for which ``Drive`` drops a line on construction."""
