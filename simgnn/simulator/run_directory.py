"""Reading and writing the JSON files of a run directory."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pydantic

from simgnn import pretrained
from simgnn.atomic_write import write_atomically
from simgnn.config import Config
from simgnn.constants import ModelConstants
from simgnn.data.splits import SplitPlan
from simgnn.errors import InputError
from simgnn.geometry.sph_moments import POWERS
from simgnn.kernels.normalization import COMPRESSION_THRESHOLD
from simgnn.metadata.schema import DatasetMetadata
from simgnn.simulator.migrations import VERSION, migrate_run

CONFIG, STATISTICS, WEIGHTS = "config.json", "statistics.json", "weights.safetensors"
_FORMAT = "simgnn-run"


@dataclass(frozen=True)
class RunDescription:
    """Everything in a run except its weights and its training state."""

    metadata: DatasetMetadata
    config: Config
    split_plan: SplitPlan
    constants: ModelConstants
    version: int = VERSION


def get_fixed_constants() -> dict[str, Any]:
    """Return the constants that are compiled in. A run that stores other values is refused."""
    return {"compression_threshold": COMPRESSION_THRESHOLD, "sph_powers": list(POWERS)}


def read_description(run_directory: Path) -> RunDescription:
    if not (run_directory / CONFIG).is_file():
        reason = f"it has no {CONFIG}" if run_directory.exists() else "it does not exist"
        names = ", ".join(pretrained.list_names())
        raise InputError(
            f"{run_directory} is not a run: {reason}. The pretrained ones are: {names}."
        )
    try:
        header, statistics = (
            json.loads((run_directory / name).read_bytes()) for name in (CONFIG, STATISTICS)
        )
        if header["format"] != _FORMAT:
            raise ValueError(f"its {CONFIG} is another program's")
        migrate_run(header, statistics)
        for name, value in get_fixed_constants().items():
            if (stored := header["fixed_constants"][name]) != value:
                raise ValueError(
                    f"it was trained with {name} = {stored}, and this simgnn has {value}"
                )
        return RunDescription(
            DatasetMetadata.model_validate(statistics),
            Config().with_changes(header["settings"]),
            SplitPlan.model_validate(header["holdout"]),
            ModelConstants.model_validate(header["constants"]),
            header["version"],
        )
    except (
        OSError, ValueError, KeyError, TypeError, AttributeError, pydantic.ValidationError,
    ) as error:  # fmt: skip
        raise InputError(f"The run {run_directory} cannot be opened: {error}.") from None


def write_description(run_directory: Path, description: RunDescription) -> None:
    """Write the statistics and then the configuration, whose presence marks a run."""
    header = {
        "format": _FORMAT,
        "version": VERSION,
        "settings": description.config.model_dump(),
        "holdout": description.split_plan.model_dump(),
        "constants": description.constants.model_dump(),
        "fixed_constants": get_fixed_constants(),
    }
    for name, content in ((STATISTICS, description.metadata.model_dump()), (CONFIG, header)):
        with write_atomically(run_directory / name) as temporary_path:
            temporary_path.write_text(json.dumps(content, indent=2) + "\n")
