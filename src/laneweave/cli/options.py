"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

TRUTH_HELP = "A ground truth map or a directory of them: laneweave, Argoverse 2, nuScenes or Lanelet2."
WINDOW_HELP = "The perception range in metres, as 60x30 or XMIN,XMAX,YMIN,YMAX[,FOV]."

# Detections
Inputs = Annotated[
    list[Path],
    typer.Argument(
        metavar="INPUT...",
        help="Files, directories or globs: drive logs, CSV or Parquet tables, "
        "or results of StreamMapNet, MapTracker, SparseDrive, MapTR or VAD.",
        show_default=False,
    ),
]
Poses = Annotated[
    Path | None,
    typer.Option(
        "--poses",
        metavar="PATH",
        help="Poses for frames that have none: a nuScenes or Argoverse 2 root, an info pickle, "
        "or a CSV, TUM, GPX or NMEA file.",
    ),
]
Site = Annotated[
    str | None,
    typer.Option("--site", metavar="NAME", help="The site of drives that name none, which then share one map frame."),
]
Producer = Annotated[
    str | None,
    typer.Option(
        "--producer",
        metavar="NAME",
        help="The detector that wrote an ambiguous result file: "
        "streammapnet, maptracker, sparsedrive, maptr-nuscenes, maptr-av2 or vad.",
    ),
]
Window = Annotated[
    str | None, typer.Option("--window", metavar="SIZE", help=f"{WINDOW_HELP} Default: estimated from the data.")
]
Protocol = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="maptrv2 or streammapnet: that project's truth for each frame of its datasets."),
]

# Georeferencing
Crs = Annotated[
    str | None,
    typer.Option("--crs", metavar="CRS", help="The projected CRS of the site's x and y, such as EPSG:32632."),
]
Origin = Annotated[
    str | None,
    typer.Option(
        "--origin",
        metavar="LAT,LON",
        help="The position of the site's x = y = 0. Its x points east and y north, or along the axes of --crs.",
    ),
]

# Merging. The first two have different types and defaults in `merge` and `store add`.
ENGINE_OPTION = typer.Option(metavar="NAME", help="learned, geometric or llm.")
ALIGN_OPTION = typer.Option("--align/--no-align", help="Correct the drives' poses from the lines that they share.")
Passes = Annotated[
    int | None, typer.Option(metavar="N", help="The maximum number of passes per location, or 0 for all. Default: 16.")
]
MapOutput = Annotated[
    Path,
    typer.Option(
        "-o",
        "--out",
        metavar="OUT",
        help="One map as .json, .geojson, .parquet, .gpkg, .osm or .xodr, or a directory for <site>.json.",
    ),
]
Model = Annotated[
    Path | None, typer.Option(metavar="PATH", help="A model from `laneweave train`. Default: the shipped model.")
]
TileWidth = Annotated[float | None, typer.Option("--tile", metavar="METRES", help="The tile width. Default: 320.")]
Scheduler = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster, whose workers must see the same files.")
]
Corrections = Annotated[
    Path | None, typer.Option(metavar="CSV", help="Write each drive's pose correction and fit to this file.")
]
Lanes = Annotated[bool, typer.Option("--lanes", help="Also build lanes. Always on for .osm and .xodr.")]

# Stores
StoreDirectory = Annotated[Path, typer.Argument(metavar="STORE", help="The store's directory.")]
SiteFilter = Annotated[str | None, typer.Option("--site", metavar="NAME", help="Only this site.")]

# Camera logs and models
Backbone = Annotated[
    str | None,
    typer.Option(metavar="NAME|DIR", help="The segmenter's backbone. Default: facebook/dinov2-small, downloaded once."),
]
Device = Annotated[
    str | None, typer.Option("--device", metavar="NAME", help="cpu or cuda. Default: a GPU if there is one.")
]
Workers = Annotated[
    int | None,
    typer.Option(metavar="N", help="Processes that load batches ahead of the step; 0 for none. Default: by the cores."),
]


def check_corrections_option(path: Path | None) -> None:
    """Reject an invalid ``--corrections`` path before the merge starts."""
    from laneweave.formats.corrections import check_corrections_path

    if path is not None:
        check_corrections_path(path)
