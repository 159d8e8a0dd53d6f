"""Pretrained runs bundled with the package. `make pretrained` trains them on built-in scenes."""

from pathlib import Path

_RUNS_DIRECTORY = Path(__file__).parent


def list_names() -> list[str]:
    return sorted(file.parent.name for file in _RUNS_DIRECTORY.glob("*/config.json"))


def find_run(name: str | Path) -> Path | None:
    return _RUNS_DIRECTORY / name if str(name) in list_names() else None
