"""Generators of mutated tables, dumps, XYZ files and NumPy archives, for tests/fuzz.py."""

import io
import zipfile
from compression import bz2, gzip, lzma, zstd

import numpy as np
from fuzz_mutation import mutate_bytes
from synthetic import make_falling_block, make_heat_trajectory
from writers import format_lammps_dump, format_rows

POSITION = make_falling_block(frames=5, dim=3).position[:, ::24].round(3)
NODE_COUNT = POSITION.shape[1]
CODECS = {".gz": gzip, ".bz2": bz2, ".xz": lzma, ".zst": zstd}


def write_text(path, text, rng):
    """Mutate `text`, and sometimes cut it, compress it, or mutate the compressed bytes."""
    data = mutate_bytes(text.encode(), rng)
    if rng.random() < 0.3:
        data = data[: -rng.choice([1, 2, 3, 5, 30])]
    if rng.random() < 0.2:
        suffix = rng.choice(list(CODECS))
        path, data = path.with_name(path.name + suffix), CODECS[suffix].compress(data)
        data = mutate_bytes(data, rng) if rng.random() < 0.3 else data
    path.write_bytes(data)
    return path, None


def choose_frames(rng):
    """Return (step, position) of one run, of a restarted run, or of two runs."""
    indices = rng.choice([range(5), [0, 1, 2, 3, 2, 3, 4], [0, 1, 2, 0, 1, 2], [0]])
    offset = rng.choice([0, 0.25])
    return [(10 * k, POSITION[k] + offset * (index > 3)) for index, k in enumerate(indices)]


def write_table(directory, rng):
    names = rng.choice(["time,id", "T,id", "t,T", "frame,run", "time,trajectory", "step,species"])
    extra_names = rng.choice(["sxx,sxy", "vx,vy", "cell_id,type", "case,tag", "tau_xy,time"])
    ids = np.arange(NODE_COUNT)
    rows = np.concatenate([
        np.column_stack([0 * ids + step, ids, position, ids // 5, position[:, 0] * 1000])
        for step, position in choose_frames(rng)
    ])  # fmt: skip
    if rng.random() < 0.3:
        rows = rows[np.argsort(rows[:, 1], kind="stable")]
    lines = [",".join(f"{v:g}" for v in row) for row in rows]
    header = f"{names},x,y,z,{extra_names}"
    if rng.random() < 0.2:
        header, lines = f"split,{header}", [f"test,{line}" for line in lines]
    text = "\n".join([header, *lines, ""])
    text = rng.choice(
        [text, text, text.replace(",", ";").replace(".", ","), format_rows(POSITION[0])]
    )
    return write_text(directory / "a.csv", text, rng)


def write_dump(directory, rng):
    names = rng.choice(["id type type x y z", "id mol element xs ys zs", "ix type id xu yu z"])
    box = rng.choice([
        "pp pp ff\n-1 2\n-1 2\n-1 2",
        "xy xz yz pp ff ss\n0 1 0.5\n0 1 0\n0 1 0",
        "abc origin pp pp ff\n4 0 0 -1\n0 4 0 -1\n1 0 4 -1",
    ])  # fmt: skip
    ids, time_format = np.arange(NODE_COUNT), rng.choice(["", "ITEM: TIME\n{}\n"])
    text = ""
    for step, position in choose_frames(rng):
        rows = np.column_stack([ids, ids % 2, ids if names[1] == "x" else ids % 2, position])
        frame = format_lammps_dump([rows], names, box).replace("TIMESTEP\n0", f"TIMESTEP\n{step}")
        text += time_format.format(step / 100) + frame
    return write_text(directory / "a.dump", text, rng)


def write_xyz(directory, rng):
    comment = rng.choice([
        'Lattice="4 0 0 0 4 0 0 0 4" Properties=species:S:1:pos:R:3:id:I:1:fixed:L:1 Time={}',
        'Lattice=[[4,0,0],[0,4,0],[1,0,4]] pbc="T T F" Origin="-1 -1 -1" step={} energy=-1.5',
        " i = {}, E = -3.4",
        "Atoms. Timestep: {}",
    ])  # fmt: skip
    text = "".join(
        f"{NODE_COUNT}\n{comment.format(step)}\n"
        + "".join(f"Ar {x} {y} {z} {k} {'TF'[k % 2]}\n" for k, (x, y, z) in enumerate(position))
        for step, position in choose_frames(rng)
    )
    return write_text(directory / "a.xyz", text, rng)


def write_archive(directory, rng):
    """Combine arrays of random names, shapes and dtypes, and sometimes mutate the bytes."""
    position = POSITION[: rng.choice([1, 3, 5]), : rng.choice([3, 5, 9])]
    frame_count, node_count = position.shape[:2]
    mesh = make_heat_trajectory(counts=(3, 2), frames=3)
    arrays = rng.choice([
        {"position": position},
        {"position": position},
        {"x": position[0]},
        {"mesh_pos": mesh.position[0], "cells": mesh.cells, **mesh.fields},
        {"trajectory_0": position},
    ])  # fmt: skip
    names = [
        "time",
        "t",
        "T",
        "dt",
        "bounds",
        "periodic",
        "kinetic_energy",
        "gravity",
        "signal",
        "id",
        "type",
        "species",
        "velocity",
        "mass",
        "sxx",
        "sxy",
        "cell_id",
        "position",
        "cells",
        "node_type",
        "world_pos",
        "length_heat",
        "step",
        "a/b",
    ]
    generator = np.random.default_rng(rng.getrandbits(32))
    for name in rng.sample(names, rng.randrange(4)):
        sizes = [frame_count, node_count, rng.choice([2, 3]), 1, 0, frame_count - 1, 6]
        shape = sizes[rng.randrange(2) :][: rng.randrange(4)]
        shape = [rng.choice(sizes) if rng.random() < 0.2 else size for size in shape]
        values = rng.choice(
            [generator.random(shape), np.ones(shape), np.ones(shape).cumsum().reshape(shape)]
        )
        dtype = rng.choice(["f8", "f8", "f4", "f2", "i8", "u1", "?", "U3", "S3", "c8", "O", ">f8"])
        arrays[name] = np.asarray(values * rng.choice([1] * 9 + [-1, 1e308, np.nan])).astype(dtype)
    file = directory / "a.npz"
    with zipfile.ZipFile(
        file, "w", rng.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
    ) as archive:
        for name, values in arrays.items():
            np.save(stream := io.BytesIO(), values)
            data = stream.getvalue()
            data = mutate_bytes(data, rng) if rng.random() < 0.1 else data
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), data, archive.compression)
    if rng.random() < 0.1:
        file.write_bytes(mutate_bytes(file.read_bytes(), rng))
    return file, None


PARSERS = {
    "table_runs": write_table,
    "dump_runs": write_dump,
    "xyz": write_xyz,
    "archives": write_archive,
}
