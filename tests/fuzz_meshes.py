"""Generators of mutated Exodus II, EnSight, CGNS, Nek5000 and d3plot files, for fuzz.py."""

import importlib.util

import h5py
import numpy as np
from fuzz_mutation import mutate_bytes
from mesh_writers import (
    extract_cells,
    make_grid,
    make_spectral_points,
    write_cgns,
    write_d3plot,
    write_ensight,
    write_exodus,
    write_nek_field_file,
)

POINTS, CELLS = make_grid(3, 3, 2)
TIMES = np.arange(3) * 0.5
HEAT = POINTS.sum(1) + TIMES[:, None]
INTEGERS = (0, 1, -1, 2, 3, 9, 20, 22, 23, 1000, 10**6, 10**8, 2**31 - 1, -(2**31))


def mutate_file(directory, rng, byte_order="<"):
    """Mutate one file. Usually replace a nonzero word, which keeps a binary layout aligned."""
    file = rng.choice(sorted(directory.iterdir()))
    data = file.read_bytes()
    if rng.random() < 0.4 or data.isascii():
        file.write_bytes(mutate_bytes(data, rng))
        return
    words = np.frombuffer(data, f"{byte_order}i4", len(data) // 4).copy()
    is_small = (words != 0) & (np.abs(words) < 20_000)
    candidates = np.flatnonzero(is_small if is_small.any() and rng.random() < 0.7 else words | 1)
    words[rng.choice(candidates)] = rng.choice(INTEGERS)
    file.write_bytes(words.tobytes() + data[words.nbytes :])


def write_exodus_files(directory, rng):
    blocks = {"a": ("HEX8", CELLS[:2]), "b": ("HEX8", CELLS[2:])}
    for index, name in enumerate(
        rng.choice([["a.e"], ["a.e", "a.e-s002"], ["a.e.2.0", "a.e.2.1"]])
    ):
        write_exodus(
            directory / name,
            POINTS,
            dict([list(blocks.items())[index]]) if ".2." in name else blocks,
            TIMES + 1.5 * ("-s" in name),
            {"T": HEAT},
            None if ".2." in name else {"rate": {"a": HEAT[:, :2]}},
            {"left": [0, 3]},
            {"bottom": ([0, 1], [1, 1])},
            {"energy": TIMES},
            np.arange(len(POINTS)) + 1,
        )
    mutate_file(directory, rng, ">")
    return directory, None


def write_ensight_files(directory, rng):
    nodes, faces = extract_cells(CELLS[:2, [0, 1, 5, 4]])
    parts = {"air": (POINTS, "hexa8", CELLS), "wall": (POINTS[nodes], "quad4", faces)}
    variables = {
        ("scalar per node", "T"): {"air": HEAT},
        ("scalar per element", "p"): {"air": HEAT[:, :4], "wall": HEAT[:, :2]},
    }
    write_ensight(directory / "a.case", parts, TIMES[:2], variables, rng.random() < 0.6)
    mutate_file(directory, rng)
    return directory / "a.case", None


def write_cgns_file(directory, rng):
    """Usually mutate a node through h5py, since otherwise only HDF5's checksums are tested."""
    zones = {"a": (POINTS, CELLS), "b": (POINTS + np.array([2, 0, 0]), (3, 3, 2))}
    boundaries = {"a": {"wall": CELLS[:2, [0, 1, 5, 4]]}, "b": {"outlet": [[3, 1, 1], [3, 3, 2]]}}
    solutions = {name: {"Pressure": HEAT[:2]} for name in zones}
    path = directory / "a.cgns"
    write_cgns(path, zones, TIMES[:2], solutions, boundaries, has_pointers=rng.random() < 0.7)
    if rng.random() < 0.15:
        mutate_file(directory, rng)
        return path, None
    with h5py.File(path, "a") as file:
        names = []
        file.visit(names.append)
        name, strategy = rng.choice(names), rng.random()
        if isinstance(file[name], h5py.Group) and strategy < 0.3:
            file[name].attrs["label"] = file[rng.choice(names)].attrs.get("label", np.bytes_("x"))
        elif isinstance(file[name], h5py.Group):
            del file[name]
        else:
            values = file.pop(name)[()]
            values.flat[rng.randrange(values.size)] = np.array(rng.choice(INTEGERS)).astype(
                values.dtype
            )
            file[name] = values if strategy < 0.8 else values.ravel()[rng.randrange(2) :]
    return path, None


def write_nek5000_files(directory, rng):
    points, piece_count = make_spectral_points(rng.choice([(2, 2), (2, 1, 1)])), rng.choice([1, 2])
    for step in range(2):
        arrays = ({} if step else {"X": points}) | {"U": points + step, "P": points[:, :1]}
        for piece, indices in enumerate(np.array_split(np.arange(len(points)), piece_count)):
            path = directory / f"a{piece}.f{step + 1:05}"
            values = {code: array[indices] for code, array in arrays.items()}
            write_nek_field_file(
                path, step, values, indices + 1, "<f4", len(points), piece, piece_count
            )
    index = "filetemplate: a%01d.f%05d\nfirsttimestep: 1\nnumtimesteps: 2\n"
    if rng.random() < 0.7:
        (directory / "a.nek5000").write_text(index)
    mutate_file(directory, rng)
    return directory, None


def write_d3plot_files(directory, rng):
    write_d3plot(
        directory / "d3plot",
        single_file=rng.random() < 0.3,
        node_coordinates=POINTS,
        node_displacement=POINTS * (1 + TIMES[:2, None, None]),
        timesteps=TIMES[:2],
        element_solid_node_indexes=CELLS,
        element_solid_part_indexes=[0, 0, 1, 1],
        element_solid_stress=np.ones((2, 4, 1, 6)),
        element_solid_is_alive=np.tri(2, 4, 2)[::-1],
        element_shell_node_indexes=CELLS[:1, :4],
        element_shell_part_indexes=[2],
        element_shell_stress=np.ones((2, 1, 3, 6)),
    )
    mutate_file(directory, rng)
    return directory / "d3plot", None


PARSERS = {
    "exodus": write_exodus_files,
    "ensight": write_ensight_files,
    "cgns": write_cgns_file,
    "nek5000": write_nek5000_files,
} | ({"d3plot": write_d3plot_files} if importlib.util.find_spec("lasso") else {})
