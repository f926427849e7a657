"""Time every command and its Python function on one drive, on the 90 real drives, and on ten times as many.

    python benchmarks/commands.py ../shared/data DIRECTORY [--only WORD]

The inputs are kept in DIRECTORY, and take 4 GB. A function is timed in a process of its own, after a call on one drive,
so start-up is not in its time, nor the libraries and the workers in its memory. Needs Linux.
"""

import argparse
import json
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from resource_usage import ResourceUsage, measure_call, measure_command

import laneweave as lw

SIZES = (1, 90, 900)
SMALL_SIZES = (1, 9, 90)
"""For cases that take seconds per drive."""
FULL = "full"
"""About a whole validation split as a detector writes it: 150 drives, with 100 lines a frame."""


class Case(NamedTuple):
    command: str | None
    """``{source}`` is the directory of inputs, ``{out}`` an empty one, and ``{count}`` the number of drives."""
    function: Callable[[Path, Path, int], object]
    sizes: tuple = SIZES


def build_reader_case(file: str, poses: str | None = None, sizes: tuple = SIZES) -> Case:
    command = f"convert {{source}}/{file} -o {{out}}" + (f" --poses {{source}}/{poses}" if poses else "")
    return Case(
        command, lambda source, out, count: lw.convert_drives(source / file, out, poses=poses and source / poses), sizes
    )


def build_engine_case(name: str, sizes: tuple = SIZES) -> Case:
    command = f"merge {{source}}/drives --per-drive --engine {name} -o {{out}}"
    return Case(
        command, lambda source, out, count: lw.merge_files(source / "drives", out, per_drive=True, engine=name), sizes
    )


def build_conversion_case(source_suffix: str, target_suffix: str) -> Case:
    command = f"convert {{source}}/lanes.{source_suffix} -o {{out}}/map.{target_suffix}"
    return Case(
        command,
        lambda source, out, count: lw.convert_map(source / f"lanes.{source_suffix}", out / f"map.{target_suffix}"),
    )


def build_view_case(suffix: str) -> Case:
    def draw_map(source, out, count):
        lw.view(
            source / "lanes.json",
            out / f"map.{suffix}",
            drives=lw.read_drives(source / "drives"),
            truth=source / "truth",
        )

    return Case(
        f"view {{source}}/lanes.json --drives {{source}}/drives --truth {{source}}/truth -o {{out}}/map.{suffix}",
        draw_map,
    )


def simulate_drives(source, out, count):
    lw.write_simulation(lw.simulate(drives=count, detector=lw.Detector()), out)


def sample_recorded_scenes(source, count):
    from laneweave.training.scenes import RecordedScenes

    scenes = RecordedScenes(lw.read_drives(source / "drives"), source / "truth")
    rng = np.random.default_rng(0)
    return [scene for _ in range(-(-count // 8)) for scene in scenes.sample_batch(rng)][:count]


def build_merger_data(source, out, count):
    from laneweave.engines.learned.weights import load_default_weights
    from laneweave.training.merger.examples import build_example

    return [build_example("stations", scene, load_default_weights()) for scene in sample_recorded_scenes(source, count)]


def build_llm_data(source, out, count):
    from laneweave.engines.llm.vocabulary import Vocabulary
    from laneweave.training.llm.examples import build_merging_example
    from laneweave.training.llm.pairs import PairGenerator
    from laneweave.training.llm.presets import PRESETS

    vocabulary = Vocabulary.from_settings(PRESETS["small"].settings)
    rng = np.random.default_rng(0)
    pairs = (
        pair
        for scene in sample_recorded_scenes(source, count)
        for pair in PairGenerator(scene, vocabulary).sample_pairs(rng)
    )
    return [build_merging_example(pair, vocabulary, rng) for pair in pairs]


def build_camera_data(source, out, count):
    from laneweave.camera.dataset import read_images
    from laneweave.camera.frame_index import FrameIndex
    from laneweave.training.camera.presets import PRESETS
    from laneweave.training.camera.targets import TargetBuilder

    settings = PRESETS["small"].settings
    frame_index = FrameIndex(lw.read_camera_logs(source / "rendered"), settings.window)
    targets = TargetBuilder(frame_index, settings)
    for frame_indices in np.arange(len(frame_index)).reshape(-1, 4):
        read_images([frame_index.frames[index] for index in frame_indices], settings)
        targets.build_image_targets(frame_indices)
        targets.get_polyline_targets(frame_indices)


def get_render_options(count: int) -> dict[str, int]:
    return {"towns": -(-count // 9), "passes": min(count, 9)}


CASES = {
    "Read drive logs": build_reader_case("drives"),
    "Read StreamMapNet, CSV": build_reader_case("submission_vector.json", "poses.csv", (*SIZES, FULL)),
    "Read StreamMapNet, info pickle": build_reader_case("submission_vector.json", "infos.pkl"),
    "Read StreamMapNet, TUM": build_reader_case("timed/submission_vector.json", "timed/trajectory.txt"),
    "Read StreamMapNet, Argoverse 2": build_reader_case("timed/submission_vector.json", "timed/av2"),
    "Read MapTR, nuScenes": build_reader_case("nuscmap_results.json", "nuscenes"),
    "Read MapTracker's pickle": build_reader_case("pos_predictions.pkl"),
    "Merge each drive, `learned`": build_engine_case("learned"),
    "Merge each drive, `geometric`": build_engine_case("geometric"),
    "Merge each drive, `llm`": build_engine_case("llm", SMALL_SIZES[:2]),
    "Merge the site": Case(
        "merge {source}/drives -o {out}", lambda source, out, count: lw.merge_files(source / "drives", out)
    ),
    "Merge the site from StreamMapNet": Case(
        "merge {source}/submission_vector.json --poses {source}/poses.csv -o {out}",
        lambda source, out, count: lw.merge_files(source / "submission_vector.json", out, poses=source / "poses.csv"),
        (*SIZES, FULL),
    ),
    "Add lanes": Case(
        "convert {source}/plain.json --drives {source}/drives -o {out}/map.json",
        lambda source, out, count: lw.convert_map(
            source / "plain.json", out / "map.json", drives=lw.read_drives(source / "drives")
        ),
    ),
    "`store add`": Case(
        "store add {out}/s {source}/drives", lambda source, out, count: lw.MapStore(out / "s").add(source / "drives")
    ),
    "`store export`": Case(
        "store export {source}/store -o {out}", lambda source, out, count: lw.MapStore(source / "store").export(out)
    ),
    "`evaluate` each drive": Case(
        "evaluate {source}/maps {source}/truth",
        lambda source, out, count: lw.evaluate(source / "maps", source / "truth"),
    ),
    "`evaluate` the site": Case(
        "evaluate {source}/plain.json {source}/truth",
        lambda source, out, count: lw.evaluate(source / "plain.json", source / "truth"),
    ),
    "`evaluate --frames`": Case(
        "evaluate {source}/drives {source}/truth --frames",
        lambda source, out, count: lw.evaluate_frames(lw.read_drives(source / "drives"), source / "truth"),
    ),
    **{f"`view` as `.{suffix}`": build_view_case(suffix) for suffix in ("html", "png")},
    **{
        f"Export `.{suffix}`": build_conversion_case("json", suffix)
        for suffix in ("json", "geojson", "parquet", "gpkg", "osm", "xodr")
    },
    **{
        f"Import `.{suffix}`": build_conversion_case(suffix, "json") for suffix in ("geojson", "parquet", "gpkg", "osm")
    },
    "`diff`": Case(
        "diff {source}/other.json {source}/plain.json -o {out}/changes.json",
        lambda source, out, count: lw.diff(source / "other.json", source / "plain.json", out / "changes.json"),
    ),
    "`simulate`": Case("simulate --drives {count} -o {out}", simulate_drives),
    "`simulate-cameras`": Case(
        "simulate-cameras --towns {towns} --passes {passes} -o {out}",
        lambda source, out, count: lw.simulate_cameras(out, **get_render_options(count)),
        SMALL_SIZES,
    ),
    "`perceive --model rendered-only`": Case(
        "perceive {source}/rendered --model rendered-only -o {out}",
        lambda source, out, count: lw.write_drives(
            lw.perceive(lw.read_camera_logs(source / "rendered"), model="rendered-only"), out
        ),
        SMALL_SIZES,
    ),
    "Data for `train merger`": Case(None, build_merger_data),
    "Data for `train llm`": Case(None, build_llm_data),
    "Data for `train camera`": Case(None, build_camera_data, SMALL_SIZES),
}


def prepare_inputs(real_drives: Path, size: int | str, directory: Path) -> None:
    """Runs in a process of its own, so that its memory is released."""
    import inputs

    partial_directory = directory.with_suffix(".part")
    shutil.rmtree(partial_directory, ignore_errors=True)
    if size == FULL:
        scenes = [inputs.build_scene(drive, queries=100) for drive, _ in inputs.generate_drive_copies(real_drives, 150)]
        inputs.write_detector_files(scenes, partial_directory, only_submission=True)
    else:
        inputs.write_inputs(real_drives, size, partial_directory)
    if size in SMALL_SIZES:
        lw.simulate_cameras(partial_directory / "rendered", **get_render_options(size))
    partial_directory.rename(directory)


def time_function(name: str, directory: Path, size: int | str) -> None:
    with tempfile.TemporaryDirectory(dir=directory) as first, tempfile.TemporaryDirectory(dir=directory) as out:
        CASES[name].function(directory / "1", Path(first), 1)
        print(json.dumps(measure_call(CASES[name].function, directory / str(size), Path(out), size)))


def measure_cell(name: str, size: int | str, directory: Path, run_step: Callable[..., str]) -> str:
    usages = []
    if command := CASES[name].command:
        with tempfile.TemporaryDirectory(dir=directory) as out:
            names = {"source": directory / str(size), "out": out, "count": size} | (
                {} if size == FULL else get_render_options(size)
            )
            usages.append(measure_command(*(word.format(**names) for word in shlex.split(command))))
    usages.append(ResourceUsage(*json.loads(run_step(name, size))))
    seconds = (f"{usage.elapsed_s:.{2 if usage.elapsed_s < 1 else 1}f}" for usage in usages)
    return " / ".join(seconds) + f" s, {' / '.join(f'{usage.peak_mb:,.0f}' for usage in usages)} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--only", action="append", default=[], help="the cases with this in their name; repeatable")
    parser.add_argument("--step", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    directory = arguments.directory
    if arguments.step:
        name = arguments.step[0]
        size = FULL if arguments.step[1] == FULL else int(arguments.step[1])
        if name in CASES:
            return time_function(name, directory, size)
        return prepare_inputs(arguments.data / "real-drives", size, directory / str(size))

    def run_step(name: str, size: int | str) -> str:
        command_line = [sys.executable, __file__, arguments.data, directory, "--step", name, str(size)]
        return subprocess.run(command_line, check=True, stdout=subprocess.PIPE, text=True).stdout

    for name, case in CASES.items():
        if not arguments.only or any(word in name for word in arguments.only):
            for size in (size for size in case.sizes if not (directory / str(size)).exists()):
                run_step("prepare", size)
            print(
                f"| {name} |",
                " | ".join(measure_cell(name, size, directory, run_step) for size in case.sizes),
                "|",
                flush=True,
            )


if __name__ == "__main__":
    main()
