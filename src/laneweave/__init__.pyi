# The public names. lazy_loader reads this file at run time, and needs relative imports.
from .camera.dashcam.reader import read_video_logs as read_video_logs
from .camera.inference import perceive as perceive
from .camera.orthophoto import write_orthophoto as write_orthophoto
from .camera.segmentation.checkpoint import load_segmenter as load_segmenter
from .camera.splits import split_by_ground as split_by_ground
from .editing.records import Edit as Edit
from .evaluation import evaluate as evaluate, evaluate_frames as evaluate_frames
from .fleet.map_diff import Difference as Difference
from .fleet.pipeline import merge as merge
from .fleet.prior.report import UpdatedMap as UpdatedMap, UpdateReport as UpdateReport
from .formats.cameras import read_camera_logs as read_camera_logs
from .formats.detections.drives import (
    convert_drives as convert_drives,
    read_drives as read_drives,
    write_drives as write_drives,
)
from .formats.ground_truth import read_truths as read_truths, read_world as read_world
from .formats.maps.dispatch import read_map as read_map, write_map as write_map
from .formats.maps.features import to_geodataframe as to_geodataframe, to_shapely as to_shapely
from .georeferencing.maps import georeference as georeference, reproject as reproject
from .lanes.pipeline import add_lanes as add_lanes
from .model import (
    AttributeSpan as AttributeSpan,
    Drive as Drive,
    Element as Element,
    Frame as Frame,
    Lines as Lines,
    Map as Map,
    MapElement as MapElement,
    MapLane as MapLane,
    Pose as Pose,
    Reference as Reference,
    Side as Side,
    Trajectory as Trajectory,
    Window as Window,
)
from .model.review import Finding as Finding, FindingKind as FindingKind, Validation as Validation
from .runtime.errors import InputError as InputError
from .simulation.cameras import simulate_cameras as simulate_cameras
from .simulation.detector.config import Detector as Detector
from .simulation.fleet import simulate as simulate, write_simulation as write_simulation
from .simulation.town import generate_town as generate_town
from .training.camera.train import train_camera as train_camera
from .training.llm.train import train_llm as train_llm
from .training.merger.train import train_merger as train_merger
from .training.segmenter.train import train_segmenter as train_segmenter
from .visualization.scene import Overlay as Overlay
from .workflows.convert import convert_map as convert_map
from .workflows.dashcam import perceive_video as perceive_video
from .workflows.diff import diff as diff
from .workflows.export import MergeSummary as MergeSummary
from .workflows.frame_view import view_frame as view_frame
from .workflows.label import label as label
from .workflows.map_store import MapStore as MapStore, RecoverySummary as RecoverySummary, StoreSummary as StoreSummary
from .workflows.merge_files import merge_files as merge_files
from .workflows.store_edits import EditSummary as EditSummary
from .workflows.validate import validate as validate
from .workflows.view import view as view
