"""Generators of damaged OpenFOAM cases for fuzz.py."""

import gzip
import shutil

import numpy as np
from fuzz_mutation import mutate_bytes
from openfoam_writer import SIDES, CaseWriter


def write_openfoam_case(directory, rng):
    patch_types = {}
    for axis, choices in enumerate([("wall", "cyclic")] * 2 + [("wall", "empty", "wedge")]):
        patch_types |= dict.fromkeys(SIDES[2 * axis : 2 * axis + 2], rng.choice(choices))
    writer = CaseWriter(
        (4, 3, rng.choice([1, 1, 2])),
        patch_types,
        rng.choice(["ascii", "ascii", "binary", "gzip"]),
        rng.choice([0, 0, 2]),
        rng.choice(["", "", "air"]),
        rng.random() < 0.7,
    )
    case = writer.write_case(directory / "case", times=(0, 1, 2))
    if rng.random() < 0.3:
        piece = case / ("processor0" if writer.processor_count else "")
        for time in range(3):
            writer.write_cloud(piece / str(time), np.eye(3) + time, np.arange(3), np.zeros(3, int))
    files = sorted(path for path in case.rglob("*") if path.is_file())
    for path in rng.sample(files, rng.choice([1, 1, 2])):
        if not path.exists():
            continue
        data, strategy = path.read_bytes(), rng.random()
        if strategy < 0.05:
            path.unlink()
        elif strategy < 0.08:
            shutil.rmtree(path.parent)
        elif strategy < 0.9:  # mutate the content, since a damaged header or checksum ends early
            header, brace, body = (gzip.decompress if path.suffix else bytes)(data).partition(b"}")
            data = header + brace + mutate_bytes(body, rng)
            path.write_bytes(gzip.compress(data) if path.suffix else data)
        else:
            path.write_bytes(mutate_bytes(data, rng))
    return case, None


PARSERS = {"openfoam": write_openfoam_case}
