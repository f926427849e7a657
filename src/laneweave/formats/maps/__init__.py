"""Map files: laneweave's JSON format and the export formats. ``dispatch`` imports an export's module on first use."""
