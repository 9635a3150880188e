"""What `shardmill presets` prints."""

import dataclasses
import json

from shardmill.schemas.presets import list_presets


def presets_table() -> str:
    rows = [("PRESET", "SIZE", "VALIDATION", "DATASET", "CONTENT")] + [
        (
            preset.preset_name,
            f"~{preset.size / 1e9:,.0f} GB" if preset.size else "-",
            preset.validation_split or "-",
            preset.dataset_name,
            preset.description,
        )
        for preset in list_presets()
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def presets_json() -> str:
    return json.dumps([dataclasses.asdict(preset) for preset in list_presets()], indent=2)
