"""One street in each dataset's format: two eastbound lanes, divided at y = 0 and split at x = 20, and a crossing."""

LANE_STARTS = {1: (0, 4), 2: (20, 4), 3: (0, 0), 4: (20, 0)}
"""The start of each lane's left side, by lane id. Lanes are 20 m long and 4 m wide."""


def build_argoverse2_archive():
    def build_points(*xy):
        return [{"x": x, "y": y, "z": 7.0} for x, y in xy]

    segments = {
        i: {
            "id": i,
            "is_intersection": False,
            "lane_type": "VEHICLE",
            "left_lane_boundary": build_points((x, y), (x + 20, y)),
            "right_lane_boundary": build_points((x, y - 4), (x + 20, y - 4)),
            "left_lane_mark_type": "SOLID_YELLOW" if y else "DASHED_WHITE",
            "right_lane_mark_type": "DASHED_WHITE" if y else "NONE",
            "successors": [999 if x else i + 1],
            "left_neighbor_id": None if y else i - 2,
            "right_neighbor_id": i + 2 if y else None,
        }
        for i, (x, y) in LANE_STARTS.items()
    }
    return {
        "lane_segments": segments,
        "drivable_areas": {5: {"id": 5, "area_boundary": build_points((0, -4), (40, -4), (40, 4), (0, 4))}},
        "pedestrian_crossings": {
            6: {"id": 6, "edge1": build_points((30, -4), (30, 4)), "edge2": build_points((33, -4), (33, 4))}
        },
    }


def build_nuscenes_expansion():
    def build_polygon(token, x0, y0, x1, y1):
        nodes = [f"{x0},{y0}", f"{x1},{y0}", f"{x1},{y1}", f"{x0},{y1}"]
        return {"token": token, "exterior_node_tokens": nodes, "holes": [{"node_tokens": []}]}

    def build_dashed_segments(x):
        return [{"node_token": f"{end},0", "segment_type": "SINGLE_DASHED_WHITE"} for end in (x, x + 20)]

    def build_lane(i, x, y):
        side = "right_lane_divider_segments" if y else "left_lane_divider_segments"
        return {"token": f"lane{i}", "polygon_token": f"p{i}", side: build_dashed_segments(x)}

    straight = {"shape": "LSR", "radius": 999.999, "segment_length": [0, 20, 0]}
    return {
        "version": "1.3",
        "node": [{"token": f"{x},{y}", "x": x, "y": y} for x in (0, 20, 30, 33, 40) for y in (-4, 0, 4)],
        "line": [{"token": f"l{x}", "node_tokens": [f"{x},0", f"{x + 20},0"]} for x in (0, 20)],
        "polygon": [
            build_polygon("c", 30, -4, 33, 4),
            *(build_polygon(f"p{i}", x, y - 4, x + 20, y) for i, (x, y) in LANE_STARTS.items()),
        ],
        "road_segment": [],
        "road_divider": [],
        "lane": [build_lane(i, x, y) for i, (x, y) in LANE_STARTS.items()],
        "lane_divider": [
            {"token": f"d{x}", "line_token": f"l{x}", "lane_divider_segments": build_dashed_segments(x)}
            for x in (0, 20)
        ],
        "ped_crossing": [{"token": "crossing", "polygon_token": "c"}],
        "arcline_path_3": {
            f"lane{i}": [{"start_pose": [x, y - 2, 0], **straight}] for i, (x, y) in LANE_STARTS.items()
        },
        "connectivity": {
            f"lane{i}": {"outgoing": ["gone" if x else f"lane{i + 1}"]} for i, (x, _) in LANE_STARTS.items()
        },
    }


def add_nuscenes_crossing(expansion, x0, y0, x1, y1):
    """The corners must be nodes of ``build_nuscenes_expansion``."""
    nodes = [f"{x0},{y0}", f"{x1},{y0}", f"{x1},{y1}", f"{x0},{y1}"]
    token = " ".join(nodes)
    expansion["polygon"].append({"token": token, "exterior_node_tokens": nodes})
    expansion["ped_crossing"].append({"token": token, "polygon_token": token})
