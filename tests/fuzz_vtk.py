"""Generators of mutated VTK indices, VTK files and XDMF, for `fuzz.py`."""

import functools
import json
import re
import tempfile
from pathlib import Path

import numpy as np
import pyvista
from fuzz_mutation import TOKENS, mutate_bytes
from synthetic import make_grid_mesh
from vtk_writers import (
    INCLUDE_MESH,
    XdmfWriter,
    format_grid,
    format_series,
    make_grid,
    split_grid,
    write_partitions,
)

POINTS, CELLS = make_grid_mesh((3, 3), simplices=True)
KEYWORDS = (
    "Temporal", "Collection", "Grid", "Cell", "Node", "Mixed", "Polyline", "Polyvertex", "XYZ",
    "Tetrahedron", "2DSMesh", "HDF", "XML", "Binary", "Function", "HyperSlab", "Reference", "Int",
    "Float32", "UInt8", "String", "vtkGhostType", "displacement", "id", "material", "42", "69", "2",
    "3", "9", "run.xdmf", "run.pvd", "step_0.vtm", "step_0.pvtu", "..", "C:\\a", "part", "name",
)  # fmt: skip


def mutate_file(file, rng):
    """Mutate the bytes of `file`, or an element or value so that its XML stays well-formed."""
    data, strategy = file.read_bytes(), rng.randrange(4)
    pattern = (
        rb"<(\w+)[^<>]*(?:/>|>[^<>]*</\1>)" if strategy == 1 else rb'(?<=[">\s])[\w.-]+(?=["<\s])'
    )
    matches = list(re.finditer(pattern, data))
    if strategy and matches:
        start, stop = rng.choice(matches).span()
        replacements = [rng.choice(matches)[0], b"", data[start:stop] * 2]
        if strategy > 1:
            replacements += [rng.choice(KEYWORDS).encode(), *rng.sample(TOKENS[:8], 2)]
        file.write_bytes(data[:start] + rng.choice(replacements) + data[stop:])
    else:
        file.write_bytes(mutate_bytes(data, rng))


@functools.cache
def render_files(write, variant):
    """Return the contents by name of the files that `write` makes, and the source's name."""
    with tempfile.TemporaryDirectory() as name:
        source = write(Path(name), variant)
        return {file.name: file.read_bytes() for file in Path(name).iterdir()}, source.name


def write_mutated(directory, rng, write, variant, pattern):
    files, source = render_files(write, variant)
    for name, content in files.items():
        (directory / name).write_bytes(content)
    for _ in range(rng.choice([1, 1, 2, 3])):
        mutate_file(directory / rng.choice(sorted(filter(re.compile(pattern).search, files))), rng)
    return directory / source, None


def make_frame(step):
    cell_data = {"p": CELLS[:, 0] + step / 2, "material": CELLS[:, 0] // 3}
    return make_grid(POINTS, CELLS, cell_data, displacement=step * POINTS / 8, id=np.arange(9))


def write_valid_index(directory, container):
    rng, owners = np.random.default_rng(0), np.arange(8) // 4
    frames = [split_grid(make_frame(step), owners, rng) for step in range(2)]
    index = write_partitions(directory, container.replace("series", "vtm"), frames, binary=False)
    if container == "series":
        files = [{"name": f"step_{step}.vtm", "time": step} for step in range(2)]
        index = directory / "run.vtm.series"
        index.write_text(json.dumps({"files": files}))
        (directory / "run.pvd").unlink()
    return index


def write_valid_frames(directory, variant):
    suffix, is_binary = variant
    for step in range(2):
        data = make_frame(step).extract_cells(range(8 - 3 * step))
        if suffix in ("vti", "vtr", "vts"):
            data = pyvista.ImageData(dimensions=(3, 3, 1))
            data["T"], data.cell_data["p"] = POINTS[:, 0] + step, np.arange(4.0)
            data = data.cast_to_rectilinear_grid() if suffix == "vtr" else data
            data = data.cast_to_structured_grid() if suffix == "vts" else data
        elif suffix == "vtp":
            data = pyvista.PolyData(make_frame(step).points, np.insert(CELLS, 0, 3, axis=1))
            data.point_data.update({f"displacement_t{k}.0": k * data.points for k in range(3)})
        data.field_data["TimeValue"] = [step / 2]
        data.save(directory / f"frame_{step}.{suffix}", binary=is_binary)
    return directory / f"frame_*.{suffix}"


def write_valid_xdmf(directory, variant):
    layout, storage = variant
    writer, steps = XdmfWriter(directory, storage), range(2)
    mesh = writer.format_mesh(POINTS, CELLS)
    if layout == "functions":
        tags = writer.format_topology(CELLS[:2, :2], "Polyline")
        tags += '<xi:include xpointer="xpointer(/Xdmf/Domain/Grid/Geometry)"/>'
        bodies = [
            INCLUDE_MESH
            + writer.format_attribute("u", POINTS * step)
            + writer.format_function("T", "DG1", POINTS[CELLS, 0] + step)
            for step in steps
        ]
        return writer.save(
            format_grid("mesh", mesh),
            format_grid("tags", tags, writer.format_attribute("tags", [1, 2], "Cell")),
            format_series("u", bodies),
        )
    if layout == "subdomains":
        mixed = np.insert(CELLS, 0, 4, axis=1).reshape(2, -1)
        parts = [
            format_grid(name, writer.format_mesh(POINTS, cells, "Mixed"))
            for name, cells in zip(("steel", "rubber"), mixed, strict=True)
        ]
        grids = [format_grid("step", *parts, time=step, collection="Spatial") for step in steps]
        return writer.save(format_grid("run", *grids, collection="Temporal"))
    origin = writer.format_item([0.0, 1.0]) + writer.format_item([0.5, 0.25])
    mesh = '<Topology TopologyType="2DCoRectMesh" Dimensions="3 3"/>'
    mesh += f'<Geometry GeometryType="ORIGIN_DXDY">{origin}</Geometry>'
    slabs = [
        f'<DataItem ItemType="HyperSlab" Dimensions="1 9">'
        f"{writer.format_item([[step, 0], [1, 1], [1, 9]])}"
        f"{writer.format_item(POINTS.T)}</DataItem>"
        for step in steps
    ]
    attribute = (
        '<Attribute Name="v"><DataItem ItemType="Function" Function="JOIN($0, 2 * $1)">{}<DataItem '
        'Reference="XML">/Xdmf/Domain/DataItem[1]</DataItem></DataItem></Attribute>'
    )
    bodies = [mesh + attribute.format(slab) for slab in slabs]
    return writer.save(writer.format_item(POINTS[:, 0]), format_series("run", bodies))


def write_index(directory, rng):
    container = rng.choice(["pvd", "pvtu", "vtm", "series"])
    return write_mutated(directory, rng, write_valid_index, container, "^(run|step)")


def write_vtk_files(directory, rng):
    if rng.random() < 0.25:
        return write_mutated(directory, rng, write_valid_index, "pvtu", "^piece")
    suffix = rng.choice(["vtk", "vtk", "vtu", "vtu", "vtp", "vti", "vtr", "vts"])
    return write_mutated(directory, rng, write_valid_frames, (suffix, rng.random() < 0.2), "")


def write_xdmf(directory, rng):
    layout = rng.choice(["functions", "subdomains", "structured"])
    variant = layout, rng.choice(["XML", "XML", "HDF", "Binary"])
    return write_mutated(directory, rng, write_valid_xdmf, variant, rng.choice(["xdmf"] * 9 + [""]))


PARSERS = {"vtk_indices": write_index, "vtk_files": write_vtk_files, "xdmf": write_xdmf}
