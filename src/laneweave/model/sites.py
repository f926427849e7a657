"""Which drives may be merged into one map. In-memory merges and map stores apply the same rule.

A site is one coordinate frame. A drive that names no site has an unknown frame, so it shares a map with other drives
only if the caller says so with ``site``. Otherwise it forms a site of its own, named after the drive.
"""

from collections.abc import Collection, Iterable, Sequence

from laneweave.model.drive import Drive
from laneweave.runtime.errors import InputError
from laneweave.runtime.text import format_names


def check_siteless_drives(drive_names: Sequence[str], named_sites: Iterable[str]) -> None:
    """Raise ``InputError`` unless at most one drive names no site, and its name is not that of a site.

    Args:
        drive_names: The drives that name no site.
        named_sites: The sites that the other drives name.
    """
    if len(drive_names) > 1 or not set(drive_names).isdisjoint(named_sites):
        raise InputError(
            f"drives that name no site ({format_names(drive_names)}) may or may not share a map frame with the others: "
            "pass site (--site NAME) if they do, or merge with per_drive (--per-drive) for one map each"
        )


def check_single_site(sites: Collection[str]) -> None:
    """Raise ``InputError`` if one map would have to hold several ``sites``."""
    if len(sites) > 1:
        raise InputError(
            f"the drives come from {len(sites)} sites ({format_names(sorted(sites))}), and one map holds one site: "
            "pass a directory as out (-o), or merge each site's drives separately"
        )


def group_by_site(drives: Sequence[Drive], default_site: str | None = None) -> dict[str, list[Drive]]:
    """Group ``drives`` by site, in order of appearance. ``default_site`` applies to those that name none."""
    if not default_site:
        siteless_names = [drive.name for drive in drives if not drive.site]
        check_siteless_drives(siteless_names, (drive.site for drive in drives if drive.site))
    drives_by_site: dict[str, list[Drive]] = {}
    for drive in drives:
        drives_by_site.setdefault(drive.site or default_site or drive.name, []).append(drive)
    return drives_by_site


def get_common_site(drives: Sequence[Drive], default_site: str | None = None) -> str:
    """Return the site of one or more ``drives``, or raise ``InputError`` if they have several."""
    sites = group_by_site(drives, default_site)
    check_single_site(sites)
    return next(iter(sites))
