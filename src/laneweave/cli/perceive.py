"""``laneweave perceive``."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import laneweave as lw
from laneweave.cli.console import format_command, print_dropped, print_message, show_progress
from laneweave.cli.options import Backbone, Crs, Device, Origin
from laneweave.cli.summaries import report_camera_logs
from laneweave.runtime.errors import InputError
from laneweave.runtime.extras import require_extra
from laneweave.runtime.text import format_count

if TYPE_CHECKING:
    from laneweave.model.cameras import CameraLog
    from laneweave.workflows.dashcam import VideoSummary

_VIDEO_PANEL = "For a video"


def _create_video_option(name: str, metavar: str, help_text: str) -> object:
    return typer.Option(name, metavar=metavar, help=help_text, rich_help_panel=_VIDEO_PANEL)


def run_perceive(
    root: Annotated[
        Path, typer.Argument(metavar="ROOT|VIDEO", help="nuScenes, Argoverse 2 sensor logs, your own rig, or a video.")
    ],
    out: Annotated[
        Path,
        typer.Option("-o", "--out", metavar="DIR", help="A directory for <drive>.jsonl, or the .png of --picture."),
    ],
    model: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="From `laneweave train camera`, or rendered-only. Default: the shipped one."),
    ] = None,
    segmenter_directory: Annotated[
        Path | None,
        typer.Option("--segmenter", metavar="DIR", help="From `laneweave train segmenter`. Default: the shipped one."),
    ] = None,
    backbone: Backbone = None,
    k: Annotated[
        int | None, typer.Option("-k", metavar="K", help="Helpers for each frame, 0 to 8. Default: 2.")
    ] = None,
    policy: Annotated[
        str, typer.Option(metavar="NAME", help="The helper selection policy: ovs, closest or random.")
    ] = "ovs",
    split: Annotated[str | None, typer.Option(metavar="NAME", help="train, val or test. Default: every log.")] = None,
    by_ground: Annotated[
        bool, typer.Option("--by-ground", help="Map the frames that `train camera --by-ground` kept for validation.")
    ] = False,
    frame_token: Annotated[
        str | None,
        typer.Option("--picture", metavar="TOKEN", help="Draw this frame's uncertainty, helpers and map instead."),
    ] = None,
    truth: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Ground truth maps for --picture. Default: the dataset's own.")
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="The random seed for --policy random.")] = 0,
    device: Device = None,
    orthophoto: Annotated[
        bool, typer.Option("--orthophoto", help="Also write the road surface from above, as a GeoTIFF for each site.")
    ] = False,
    crs: Crs = None,
    origin: Origin = None,
    poses: Annotated[Path | None, _create_video_option("--poses", "TRACK", "A CSV, TUM, GPX or NMEA file.")] = None,
    fov_deg: Annotated[float | None, _create_video_option("--fov", "DEGREES", "The horizontal field of view.")] = None,
    camera_height_m: Annotated[
        float | None, _create_video_option("--camera-height", "METRES", "The camera's height above the road.")
    ] = None,
    start_time: Annotated[
        str | None,
        _create_video_option(
            "--start-time", "T", "The first frame's time, in seconds or ISO 8601. Default: the track's first time."
        ),
    ] = None,
    site: Annotated[str | None, _create_video_option("--site", "NAME", "The site, if the track names none.")] = None,
    distortion: Annotated[
        str | None, _create_video_option("--distortion", "K1,K2,...", "OpenCV's distortion coefficients.")
    ] = None,
    distortion_model: Annotated[
        str | None, _create_video_option("--distortion-model", "NAME", "radial-tangential (the default) or fisheye.")
    ] = None,
) -> None:
    """Turn camera logs, or a dashcam's video and track, into drive logs for `merge`."""
    perceive = lw.perceive  # Reports a missing extra before PyTorch is imported.
    require_extra("camera", "mapping from cameras", "av", "cv2", "rasterio")
    from laneweave.camera.checkpoint import load_model
    from laneweave.camera.inference import check_inference_options, resolve_segmenter
    from laneweave.camera.segmentation.checkpoint import load_segmenter
    from laneweave.camera.splits import read_split
    from laneweave.formats.detections.overwrite import check_named_logs_output
    from laneweave.runtime.filesystem import check_writable
    from laneweave.workflows.dashcam import perceive_video

    required_video_options = {"--poses": poses, "--fov": fov_deg, "--camera-height": camera_height_m}
    is_video = root.is_file() or (not root.is_dir() and poses is not None)
    if is_video:
        dataset_options = {"--split": split, "--by-ground": by_ground or None, "--picture": frame_token}
        _reject_options(dataset_options | {"--truth": truth, "--crs": crs, "--origin": origin}, "to a video")
        if missing := [name for name, value in required_video_options.items() if value is None]:
            raise InputError(f"{root} is not a directory of camera logs. A video needs {', '.join(missing)}")
    else:
        lens_options = {"--distortion": distortion, "--distortion-model": distortion_model}
        other_options = {"--start-time": start_time, "--site": site}
        _reject_options({**required_video_options, **other_options, **lens_options}, "to a directory of camera logs")
    if not orthophoto:
        _reject_options({"--crs": crs, "--origin": origin}, "without --orthophoto")
    if frame_token is not None:
        _reject_options({"--orthophoto": orthophoto or None}, "with --picture")
    out = out.expanduser()
    check_writable(out, is_directory=frame_token is None and out.suffix.lower() != ".jsonl")
    loaded_model = load_model(model, device)
    segmenter = load_segmenter(segmenter_directory, backbone, device) if segmenter_directory or backbone else None
    if is_video:
        assert poses is not None and fov_deg is not None and camera_height_m is not None
        summary = perceive_video(
            root,
            out,
            poses=poses,
            fov_deg=fov_deg,
            camera_height_m=camera_height_m,
            start_time=start_time,
            site=site,
            distortion=_parse_distortion(distortion),
            distortion_model=distortion_model or "radial-tangential",
            orthophoto=orthophoto,
            model=loaded_model,
            segmenter=segmenter,
            k=k,
            policy=policy,
            seed=seed,
            progress=show_progress,
        )
        _report_video(summary)
        return
    window = loaded_model.settings.window
    logs = read_split(
        root, window, training=False, split=split, by_ground=by_ground, truth=truth, progress=show_progress
    )
    report_camera_logs(logs)
    if frame_token is not None:
        lw.view_frame(logs, frame_token, out, model=loaded_model, segmenter=segmenter, k=k, policy=policy, seed=seed)
        print_message(f"Wrote {out}")
        return
    check_named_logs_output(out, [log.name for log in logs])
    if orthophoto:
        check_inference_options(k, policy, seed)
        segmenter = resolve_segmenter(loaded_model, segmenter)
        _write_orthophotos(logs, out.parent if out.suffix.lower() == ".jsonl" else out, crs, origin)
    drives = perceive(
        logs, model=loaded_model, segmenter=segmenter, k=k, policy=policy, seed=seed, progress=show_progress
    )
    lw.write_drives(drives, out, progress=show_progress)
    print_dropped(*(drive.dropped for drive in drives))
    lines = format_count(sum(len(drive.lines) for drive in drives), "line")
    merge_command = format_command("merge", out, "-o", "maps")
    print_message(f"Wrote {lines} of {format_count(len(drives), 'drive')} to {out}. Merge them with: {merge_command}")


def _reject_options(values_by_option: Mapping[str, object], context: str) -> None:
    for option, value in values_by_option.items():
        if value is not None:
            raise InputError(f"{option} does not apply {context}: remove it")


def _parse_distortion(text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(value) for value in text.split(",")]
    except ValueError:
        raise InputError(f"distortion (--distortion) must be numbers separated by commas, got {text!r}") from None


def _write_orthophotos(logs: Sequence[CameraLog], directory: Path, crs: str | None, origin: str | None) -> None:
    from laneweave.camera.orthophoto import check_orthophoto_path, write_orthophoto
    from laneweave.runtime.filesystem import encode_file_stem

    paths_by_site = {log.site: directory / f"{encode_file_stem(log.site)}.tif" for log in logs}
    if origin is not None and len(paths_by_site) > 1:
        raise InputError(f"origin (--origin) applies to one site, got {len(paths_by_site)}: pass one site's logs")
    for path in paths_by_site.values():
        check_orthophoto_path(path)
    for site, path in paths_by_site.items():
        site_logs = [log for log in logs if log.site == site]
        write_orthophoto(site_logs, path, crs=crs, origin=origin, progress=show_progress)
        print_message(f"Wrote {path}")


def _report_video(summary: VideoSummary) -> None:
    print_dropped(summary.dropped)
    print_message(
        f"Estimated the camera's pitch as {summary.pitch_deg:.1f} degrees downwards, "
        f"and its yaw as {summary.yaw_deg:.1f} degrees to the left"
    )
    if summary.orthophoto:
        print_message(f"Wrote {summary.orthophoto}")
    frames = format_count(summary.frame_count, "frame")
    merge_command = format_command("merge", summary.drive_log, "-o", "maps")
    print_message(f"Wrote {frames} to {summary.drive_log}. Merge them with: {merge_command}")
