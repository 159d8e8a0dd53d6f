"""Mutate valid files at random. Importing each must succeed or raise InputError within 20 s.

python tests/fuzz.py MINUTES [PARSER]...
"""

import json
import logging
import pickle
import random
import sys
import tempfile
import time
import warnings
import zipfile
from pathlib import Path

import fuzz_meshes
import fuzz_openfoam
import fuzz_text
import fuzz_vtk
import numpy as np
import psutil
from fuzz_mutation import mutate_bytes
from synthetic import make_falling_block, make_heat_trajectory
from writers import (
    encode_example,
    encode_record,
    format_lammps_dump,
    format_rows,
    shuffle_rows,
    write_mesh_records,
)

import simgnn

POSITION = make_falling_block(frames=5).position[:, :9]


def write_csv(directory, rng):
    rows = np.concatenate(
        [np.insert(r, 0, t / 4, axis=1) for t, r in enumerate(shuffle_rows(POSITION))]
    )
    text = "time,id,x,y\n" + format_rows(rows.round(3)).replace(",1", ",10")
    if rng.random() < 0.3:
        np.save(directory / "a.npy", POSITION)
        np.save(directory / "b.npy", POSITION)
        (directory / "cases").write_bytes(
            mutate_bytes(b"case,split,g_x,g_y\na,test,1,2\nb,,3,4\n", rng)
        )
        return directory / "*.npy", directory / "cases"
    text = rng.choice([text, "Title\n\n" + text.replace(",", ";").replace(".", ",")])
    (directory / "a.csv").write_bytes(mutate_bytes(text.encode(), rng))
    return directory / "a.csv", None


def write_lammps(directory, rng):
    frames = shuffle_rows(np.dstack([POSITION, POSITION]).round(2))
    frames = [rows[rng.random() < 0.2 :] for rows in frames]
    text = format_lammps_dump(frames, "id xs ys vx vy", "xy xz yz pp ff ss\n0 1 0.5\n0 1 0\n0 1 0")
    (directory / "a.dump").write_bytes(mutate_bytes(text.encode(), rng))
    return directory / "a.dump", None


def write_tfrecord(directory, rng):
    """Usually mutate the payload before encoding, since otherwise only the checksum is tested."""
    if rng.random() < 0.5:
        mesh = make_heat_trajectory(counts=(3, 2), frames=3)
        cells = [mesh.cells.astype(np.int32)] * 3
        write_mesh_records(directory, {"mesh_pos": mesh.position, "cells": cells, **mesh.fields})
        metadata_file = directory / "meta.json"
    else:
        lists = {
            "position": POSITION.astype(np.float32),
            "step_context": np.ones((5, 1), np.float32),
        }
        payload = encode_example({"particle_type": np.full(9, 5)}, lists)
        (directory / "valid.tfrecord").write_bytes(encode_record(payload))
        metadata_file = directory / "metadata.json"
        metadata_file.write_text('{"dim": 2, "dt": 0.1, "bounds": [[0, 1], [0, 1]]}')
    file, strategy = directory / "valid.tfrecord", rng.random()
    if strategy < 0.6:
        file.write_bytes(encode_record(mutate_bytes(file.read_bytes()[12:-4], rng)))
    else:
        file = metadata_file if strategy < 0.9 else file
        file.write_bytes(mutate_bytes(file.read_bytes(), rng))
    return directory, None


def write_pickle(directory, rng):
    if rng.random() < 0.5:
        rollout = dict.fromkeys(["predicted_rollout", "ground_truth_rollout"], POSITION[:1, :2])
        rollout |= {
            "initial_positions": POSITION[:2, :2],
            "particle_types": [1, 3],
            "metadata": {"dt": 1},
        }
        (directory / "a.pkl").write_bytes(
            mutate_bytes(pickle.dumps(rollout, rng.randrange(6)), rng)
        )
        return directory / "a.pkl", None
    entry, file = np.empty(3, object), directory / "a.npz"
    entry[:] = POSITION[:3, :2], [5, 6], np.float32(0.5)
    mesh = {
        "pos": POSITION[:1, :3],
        "cells": np.arange(3)[None, None],
        "velocity": POSITION[:2, :3],
    }
    np.savez(file, **rng.choice([{"a": entry}, {"a": mesh}, {"position": POSITION[:3, :2]}]))
    if rng.random() < 0.2:
        file.write_bytes(mutate_bytes(file.read_bytes(), rng))
        return file, None
    with zipfile.ZipFile(file) as archive:
        name = archive.namelist()[0]
        content = archive.read(name)
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(name, mutate_bytes(content, rng))
    return file, None


def write_vtk_index(directory, rng):
    """Mutate the index file, which simgnn parses. VTK parses the frames."""
    for index, points in enumerate(POSITION[:3]):
        rows = format_rows(np.insert(points, 2, 0, axis=1), " ")
        header = "# vtk DataFile Version 3.0\n\nASCII\nDATASET POLYDATA\nPOINTS 9 float\n"
        (directory / f"{index}.vtk").write_text(header + rows + "\n")
    elements = "".join(f'<DataSet timestep="0.{k}" file="{k}.vtk"/>' for k in range(3))
    files = [{"name": f"{k}.vtk", "time": k} for k in range(3)]
    name, text = rng.choice([
        ("a.pvd", f'<VTKFile type="Collection"><Collection>{elements}</Collection></VTKFile>'),
        ("a.vtk.series", json.dumps({"files": files})),
    ])  # fmt: skip
    (directory / name).write_bytes(mutate_bytes(text.encode(), rng))
    return directory / name, None


def write_native_file(directory, rng):
    """Overwrite bytes in place, since HDF5 addresses its contents by offset."""
    mesh = make_heat_trajectory(counts=(3, 2), frames=3).with_notes("A note.")
    simgnn.save({"train": mesh, "test": POSITION}, directory / "a.h5")
    data = np.fromfile(directory / "a.h5", np.uint8)
    for offset in rng.sample(np.flatnonzero(data).tolist(), rng.choice([1, 1, 3])):
        data[offset + rng.choice([0, 0, -1])] = rng.choice([0, 1, 255, rng.randrange(256)])
    data.tofile(directory / "a.h5")
    return rng.choice([directory, directory / "a.h5"]), None


PARSERS = {
    "native": write_native_file,
    "tables": write_csv,
    "dumps": write_lammps,
    "records": write_tfrecord,
    "pickles": write_pickle,
    "listings": write_vtk_index,
    **fuzz_text.PARSERS,
    **fuzz_vtk.PARSERS,
    **fuzz_openfoam.PARSERS,
    **fuzz_meshes.PARSERS,
}


def read_cpu_seconds():
    """Return the CPU time of this process, and of its running and finished reader workers."""
    process = psutil.Process()
    return sum(sum(member.cpu_times()[:4]) for member in (process, *process.children()))


def run_trial(parser, seed):
    """Write a mutated file for `parser` from `seed`, and return whether it was imported."""
    with tempfile.TemporaryDirectory() as name, warnings.catch_warnings(action="ignore"):
        directory, start_time = Path(name), read_cpu_seconds()
        source, cases = PARSERS[parser](directory, random.Random(seed))
        initial_files = set(directory.iterdir())
        try:
            simgnn.save(simgnn.open_dataset(source, cases=cases), directory / "out.h5")
        except simgnn.InputError:
            assert set(directory.iterdir()) == initial_files
        assert read_cpu_seconds() - start_time < 20
        return (directory / "out.h5").exists()


if __name__ == "__main__":
    logging.getLogger("simgnn").setLevel(logging.ERROR)
    failures = set()
    for parser in sys.argv[2:] or PARSERS:
        deadline = read_cpu_seconds() + 60 * float(sys.argv[1])
        seed, trial_count, import_count = time.time_ns(), 0, 0
        while read_cpu_seconds() < deadline:
            trial_count += 1
            try:
                import_count += run_trial(parser, seed + trial_count)
            except Exception as error:
                if (failure := (parser, type(error), str(error)[:25])) not in failures:
                    logging.exception("run_trial(%r, %d)", parser, seed + trial_count)
                failures.add(failure)
        print(
            f"{parser}: {trial_count} files, {import_count} imported, "
            f"{len(failures)} failures so far",
            flush=True,
        )
    sys.exit(bool(failures))
