"""Find the parts and time steps of an OpenFOAM case from its directories, without VTK."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from simgnn.errors import InputError

_TIME_NAME = re.compile(r"-?\d+(\.\d*)?(e[+-]?\d{1,2})?")
_PROCESSOR_NAME = re.compile(r"processor(\d+)")
Pieces = tuple[Path, ...]  # the case directory, or each processor's


@dataclass(frozen=True, order=True)
class Part:
    region: str = ""  # empty for the default region
    cloud: str = ""  # empty for the region's mesh

    @property
    def name(self) -> str:
        return "/".join(filter(None, (self.region, self.cloud))) or "region0"

    @property
    def subdirectory(self) -> Path:
        return Path(self.region, *(("lagrangian", self.cloud) if self.cloud else ()))


@dataclass(frozen=True)
class TimeStep:
    time: float
    pieces: Pieces
    names: frozenset[str]  # of the part's files
    is_solver_output: bool  # function objects and utilities write no `uniform/time`


def has_mesh(directory: Path) -> bool:
    return any(
        any(directory.glob(pattern)) for pattern in ("constant/polyMesh", "constant/*/polyMesh")
    )


def list_times(directory: Path) -> dict[float, Path]:
    children = (p for p in directory.iterdir() if _TIME_NAME.fullmatch(p.name) and p.is_dir())
    return dict(sorted((float(child.name), child) for child in children))


def list_meshes(directory: Path, region: str) -> list[tuple[float, Path]]:
    """Return the time from which each mesh applies, and its path relative to `directory`."""
    names = {-math.inf: "constant"} | {t: path.name for t, path in list_times(directory).items()}
    meshes = [(time, Path(name, region, "polyMesh")) for time, name in names.items()]
    return meshes[:1] + [(t, p) for t, p in meshes[1:] if "boundary" in _list_files(directory / p)]


def select_frames(
    case: Path, part_name: str | None, ignored: frozenset[str]
) -> tuple[Part, list[TimeStep], list[str]]:
    """Return the part to read, its time steps, and notes on all that is left out."""
    layouts = _find_layouts(case)
    parts = sorted({part for pieces in layouts for part in _list_parts(pieces)})
    scans = {part: [_scan_times(pieces, part) for pieces in layouts] for part in parts}
    time_counts = {part: max(map(len, scans[part])) for part in parts}
    part = _select_part(case, part_name, time_counts)
    notes = [
        f"The {'particle cloud' if other.cloud else 'region'} '{other.name}' is left out. "
        f"data.part={other.name} reads it."
        for other in parts
        if other != part and time_counts[other]
    ]
    steps, *others = sorted(scans[part], key=lambda s: -sum(len(t.names) for t in s.values()))
    if others and (extra_times := sorted(others[0].keys() - steps.keys())):
        mesh_directory = layouts[1][0] / "constant" / part.region / "polyMesh"
        if part.cloud or "pointProcAddressing" in _list_files(mesh_directory):  # it is one mesh
            steps = others[0] | steps
        else:
            notes.append(
                "Left out, since the case and its processors may have different meshes: "
                f"{_format_times(extra_times)}."
            )
    if ignored_names := sorted({name for step in steps.values() for name in step.names & ignored}):
        notes.append(f"Left out, as data.ignore requests: {', '.join(ignored_names)}.")
    ordered_steps = [replace(step, names=step.names - ignored) for _, step in sorted(steps.items())]
    complete = _drop_incomplete_steps(ordered_steps, notes)
    return part, complete or [TimeStep(0, layouts[0], frozenset(), False)], notes


def _find_layouts(case: Path) -> list[Pieces]:
    """Return the case itself and its processors, as far as they have a mesh."""
    layouts = [p for p in ((case,), _list_processors(case)) if p and has_mesh(p[0])]
    collated_times = {t for path in case.glob("processors[0-9]*/") for t in list_times(path)}
    if collated_times - {time for pieces in layouts for time in list_times(pieces[0])}:
        raise InputError(
            f"The OpenFOAM case {case} has collated output, which VTK does not read. Run "
            "reconstructPar in it first."
        )
    if not layouts:
        raise InputError(
            f"The OpenFOAM case {case} has no mesh. Run blockMesh or another mesher in it first."
        )
    return layouts


def _drop_incomplete_steps(steps: list[TimeStep], notes: list[str]) -> list[TimeStep]:
    """Return the steps that have the required files, and append `notes` on the others."""
    required = _find_required_names(steps)
    complete = [step for step in steps if required <= step.names]
    if incomplete := [step for step in steps if not required <= step.names]:
        missing_names = sorted({name for step in incomplete for name in required - step.names})
        times = _format_times(step.time for step in incomplete)
        notes.append(f"Left out for lacking {', '.join(missing_names)}: {times}.")
    stray_names = {n for s in incomplete for n in s.names} - {n for s in complete for n in s.names}
    if stray_names:
        notes.append(f"Left out with the times that hold them: {', '.join(sorted(stray_names))}.")
    return complete


def _format_times(times: Iterable[float]) -> str:
    names = [f"{time:g}" for time in times]
    if len(names) > 6:
        return f"{len(names)} times from {names[0]} to {names[-1]}"
    return f"time{'s' * (len(names) > 1)} {', '.join(names)}"


def _list_processors(case: Path) -> Pieces:
    matches = (_PROCESSOR_NAME.fullmatch(path.name) for path in case.glob("processor*/"))
    return tuple(case / m[0] for m in sorted(filter(None, matches), key=lambda m: int(m[1])))


def _list_parts(pieces: Pieces) -> Iterator[Part]:
    regions = [path.parent.name for path in pieces[0].glob("constant/*/polyMesh")]
    regions += [""] * (pieces[0] / "constant/polyMesh").is_dir()
    yield from map(Part, regions)
    for directory in (path for piece in pieces for path in list_times(piece).values()):
        for region in regions:
            yield from (Part(region, p.name) for p in (directory / region).glob("lagrangian/*/"))


def _scan_times(pieces: Pieces, part: Part) -> dict[float, TimeStep]:
    """List the files of `part` at each time. A processor with no particles has no cloud."""
    if not (pieces[0] / "constant" / part.region / "polyMesh").is_dir():
        return {}
    times, steps = [list_times(piece) for piece in pieces], {}
    for time in {time for piece_times in times for time in piece_times}:
        listings = [_list_files(t[time] / part.subdirectory) if time in t else set() for t in times]
        if any(listings):
            names = set.union(*listings) if part.cloud else set.intersection(*listings)
            is_solver_output = time in times[0] and any(times[0][time].glob("uniform/time*"))
            steps[time] = TimeStep(time, pieces, frozenset(names), is_solver_output)
    return steps


def _list_files(directory: Path) -> set[str]:
    if not directory.is_dir():
        return set()
    with os.scandir(directory) as entries:
        return {e.name.removesuffix(".gz") for e in entries if e.is_file() and e.name[0] != "."}


def _select_part(case: Path, name: str | None, time_counts: dict[Part, int]) -> Part:
    """Return the part `name`. By default, prefer a part with results, and a mesh to a cloud."""
    parts = list(time_counts)
    if name is not None:
        candidates = [p for p in parts if p.name == name] or [p for p in parts if p.cloud == name]
    elif time_counts.get(Part(), 0) > 1:  # any other region, such as a wall film, is secondary
        candidates = [Part()]
    else:
        ranks = {part: (min(count, 2), not part.cloud) for part, count in time_counts.items()}
        candidates = [part for part in parts if ranks[part] == max(ranks.values())]
    if len(candidates) != 1:
        problem = "several regions or clouds" if name is None else f"no unique part named '{name}'"
        names = [part.name for part in parts if time_counts[part]] or [part.name for part in parts]
        raise InputError(
            f"The OpenFOAM case {case} has {problem}. Set data.part to one of: {', '.join(names)}."
        )
    return candidates[0]


def _find_required_names(steps: Sequence[TimeStep]) -> frozenset[str]:
    """Return the files that a time needs to be a frame: those that most of the solver's times have.

    A field that the initial conditions lack is derived, so it is never a reason to drop a time.
    """
    written = [step for step in steps if step.is_solver_output] or steps
    counts = Counter(name for step in written for name in step.names)
    usual = frozenset(name for name, count in counts.items() if 2 * count > len(written))
    if not steps or (steps[0].time != 0 and usual):
        return usual
    return usual & steps[0].names or usual or steps[0].names
