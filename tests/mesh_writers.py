"""Write Exodus II, EnSight, CGNS, Nek5000 and d3plot files without the readers' libraries.

Only d3plot files are written by the library that reads them.
"""

import h5py
import numpy as np
from scipy.io import netcdf_file

_CORNER_OFFSETS = np.array([[x, y, z] for z in (0, 1) for x, y in ((0, 0), (1, 0), (1, 1), (0, 1))])


def get_type_names(trajectory):
    return [trajectory.declared.type_names[k] for k in trajectory.node_type.tolist()]


def make_grid(*node_counts):
    """Return a unit-spaced grid's points and quads or hexahedra. x varies fastest in both."""
    dim = len(node_counts)
    points, origins = (
        np.indices([count - reduction for count in node_counts[::-1]]).reshape(dim, -1)[::-1].T
        for reduction in (0, 1)
    )
    strides = np.cumprod([1, *node_counts[:-1]])
    return points.astype(float), (origins[:, None] + _CORNER_OFFSETS[: 2**dim, :dim]) @ strides


def extract_cells(cells):
    """Return the indices of the nodes of `cells`, and the cells in that local numbering."""
    nodes, local_cells = np.unique(cells, return_inverse=True)
    return nodes, local_cells.reshape(cells.shape)


def write_exodus(
    path,
    points,
    blocks,  # {name: (element type, cells)}
    times=(),
    nodal=None,  # {name: [frames, nodes]}
    elemental=None,  # {name: {block name: [frames, cells]}}
    node_sets=None,  # {name: node indices}
    side_sets=None,  # {name: (element indices, side numbers)}
    global_variables=None,  # {name: [frames]}
    node_ids=None,
):
    """Write the netCDF variables of the Exodus II specification, as libMesh does."""
    with netcdf_file(path, "w", version=2) as file:
        file.api_version = file.version = np.float32(8.11)
        file.floating_point_word_size, file.file_size = np.int32(8), np.int32(1)
        file.title = "test"
        file.createDimension("time_step", None)
        file.createDimension("len_string", 33)

        def add_variable(name, values, *dimensions):
            values = np.asarray(values)
            for dimension, size in zip(dimensions, values.shape, strict=True):
                if dimension not in file.dimensions:
                    file.createDimension(dimension, size)
            dtype = {"i": "i4", "b": "i4", "f": "f8", "S": "c"}[values.dtype.kind]
            variable = file.createVariable(name, dtype, dimensions)
            if values.size:
                variable[:] = values
            return variable

        def add_names(name, names, dimension):
            characters = np.array(list(names), "S33")[:, None].view("S1")
            add_variable(name, characters, dimension, "len_name")

        def add_entities(prefix, names, dimension):
            add_names(f"{prefix}_names", names, dimension)
            add_variable(f"{prefix}_status", [1] * len(names), dimension)
            add_variable(f"{prefix}_prop1", np.arange(len(names)) + 1, dimension).name = "ID"

        add_variable("time_whole", np.array(times, float), "time_step")
        add_names("coor_names", "xyz"[: points.shape[1]], "num_dim")
        for axis, coordinate in zip("xyz", points.T, strict=False):
            add_variable(f"coord{axis}", coordinate, "num_nodes")
        if node_ids is not None:
            add_variable("node_num_map", node_ids, "num_nodes")
        file.createDimension("num_elem", sum(len(cells) for _, cells in blocks.values()))
        add_entities("eb", blocks, "num_el_blk")
        for k, (element_type, cells) in enumerate(blocks.values(), 1):
            dimensions = f"num_el_in_blk{k}", f"num_nod_per_el{k}"
            add_variable(f"connect{k}", cells + 1, *dimensions).elem_type = element_type
        if node_sets:
            add_entities("ns", node_sets, "num_node_sets")
            for k, nodes in enumerate(node_sets.values(), 1):
                add_variable(f"node_ns{k}", np.add(nodes, 1), f"num_nod_ns{k}")
        if side_sets:
            add_entities("ss", side_sets, "num_side_sets")
            for k, (elements, sides) in enumerate(side_sets.values(), 1):
                add_variable(f"elem_ss{k}", np.add(elements, 1), f"num_side_ss{k}")
                add_variable(f"side_ss{k}", sides, f"num_side_ss{k}")
        if nodal:
            add_names("name_nod_var", nodal, "num_nod_var")
            for k, values in enumerate(nodal.values(), 1):
                add_variable(f"vals_nod_var{k}", values, "time_step", "num_nodes")
        if elemental:
            add_names("name_elem_var", elemental, "num_elem_var")
            truth_table = [[name in values for values in elemental.values()] for name in blocks]
            add_variable("elem_var_tab", truth_table, "num_el_blk", "num_elem_var")
            for k, by_block in enumerate(elemental.values(), 1):
                for name, values in by_block.items():
                    j = list(blocks).index(name) + 1
                    add_variable(f"vals_elem_var{k}eb{j}", values, "time_step", f"num_el_in_blk{j}")
        if global_variables:
            add_names("name_glo_var", global_variables, "num_glo_var")
            values = np.stack(list(global_variables.values()), 1)
            add_variable("vals_glo_var", values, "time_step", "num_glo_var")


def write_ensight(
    path,
    parts,  # {name: (points [nodes, 3] or [frames, nodes, 3], element type, cells)}
    times,
    variables,  # {(kind, name): {part name: [frames, values] or [frames, values, channels]}}
    is_binary=True,
):
    """Write an EnSight Gold case. `kind` is, for example, "scalar per node"."""

    def encode_items(*items):
        if is_binary:
            return b"".join(
                item.encode().ljust(80, b"\0")
                if isinstance(item, str)
                else np.asarray(item).astype(f"<{np.asarray(item).dtype.kind}4").tobytes()
                for item in items
            )
        lines = []
        for item in items:
            if isinstance(item, str):
                lines.append(item)
            elif np.asarray(item).dtype.kind == "f":
                lines += [f"{value:12.5e}" for value in np.ravel(item)]
            else:
                lines += ["".join(f"{i:10d}" for i in np.ravel(row)) for row in np.atleast_1d(item)]
        return "".join(f"{line}\n" for line in lines).encode()

    is_moving = any(points.ndim == 3 for points, _, _ in parts.values())
    for frame in range(len(times) if is_moving else 1):
        items = ["C Binary"] * is_binary + ["test", "mesh", "node id off", "element id off"]
        for number, (name, (points, element_type, cells)) in enumerate(parts.items(), 1):
            points = points[frame] if points.ndim == 3 else points
            items += ["part", number, name, "coordinates", len(points), points.T]
            items += [element_type, len(cells), cells + 1]
        path.with_suffix(f".geo{frame:04}" if is_moving else ".geo").write_bytes(
            encode_items(*items)
        )
    model = f"1 {path.stem}.geo****" if is_moving else f"{path.stem}.geo"
    lines = ["FORMAT", "type: ensight gold", "GEOMETRY", f"model: {model}", "VARIABLE"]
    for (kind, name), by_part in variables.items():
        lines.append(f"{kind}: 1 {name} {path.stem}.{name}****")
        for frame in range(len(times)):
            items = [name]
            for part, values in by_part.items():
                section = "coordinates" if kind.endswith("node") else parts[part][1]
                items += ["part", list(parts).index(part) + 1, section, values[frame].T]
            path.with_suffix(f".{name}{frame:04}").write_bytes(encode_items(*items))
    lines += ["TIME", "time set: 1", f"number of steps: {len(times)}"]
    lines += ["filename start number: 0", "filename increment: 1", "time values:"]
    path.write_text("\n".join([*lines, *map(str, times)]) + "\n")


def add_cgns_node(parent, name, label, value=None):
    """Add a node in the layout of the CGNS/HDF5 file mapping. Arrays are in C order."""
    group = parent.create_group(name, track_order=True)
    data_type = "MT"
    if isinstance(value, str):
        data_type, value = "C1", np.frombuffer(value.encode(), np.int8)
    elif value is not None:
        value = np.atleast_1d(value)
        data_type, dtype = {"i": ("I4", "i4"), "f": ("R8", "f8"), "U": ("C1", "S32")}[
            value.dtype.kind
        ]
        value = value.astype(dtype)
        if data_type == "C1":
            value = np.strings.ljust(value, 32)[:, None].view(np.int8)
    for key, text, size in (("name", name, 33), ("label", label, 33), ("type", data_type, 3)):
        group.attrs[key] = np.array(text, f"S{size}")
    group.attrs["flags"] = np.array([1], np.int32)
    if value is not None:
        group[" data"] = value
    return group


def write_cgns(
    path,
    zones,  # {name: (points [nodes, dim] or [frames, nodes, dim], cells or a structured shape)}
    times,  # or None for a file without BaseIterativeData_t
    solutions,  # {zone name: {field name: [frames, nodes or cells]}}
    boundaries=None,  # {zone name: {name: faces, or the index range of a structured zone}}
    location="Vertex",
    has_pointers=True,
):
    with h5py.File(path, "w", track_order=True) as file:
        for key, text in (("name", "HDF5 MotherNode"), ("label", "Root Node of HDF5 File")):
            file.attrs[key] = np.array(text, "S33")
        file.attrs["type"] = np.array("MT", "S3")
        file[" format"] = np.frombuffer(b"IEEE_LITTLE_32\0", np.int8)
        file[" hdf5version"] = np.frombuffer(b"HDF5 Version 1.10.8".ljust(33, b"\0"), np.int8)
        version = add_cgns_node(file, "CGNSLibraryVersion", "CGNSLibraryVersion_t")
        version.attrs["type"], version[" data"] = np.array("R4", "S3"), np.float32([3.4])
        dim = next(iter(zones.values()))[0].shape[-1]
        base = add_cgns_node(file, "Base", "CGNSBase_t", [dim, dim])
        if times is not None:
            steps = add_cgns_node(base, "Steps", "BaseIterativeData_t", len(times))
            add_cgns_node(steps, "TimeValues", "DataArray_t", np.array(times, float))
        for name, (points, cells) in zones.items():
            zone = _add_cgns_zone(base, name, points, cells, (boundaries or {}).get(name, {}))
            frame_count = len(next(iter(solutions[name].values())))
            names = [f"Solution{10 * (frame + 1)}" for frame in range(frame_count)]
            for frame, solution_name in enumerate(names):
                solution = add_cgns_node(zone, solution_name, "FlowSolution_t")
                add_cgns_node(solution, "GridLocation", "GridLocation_t", location)
                for field, values in solutions[name].items():
                    values = values[frame]
                    if isinstance(cells, tuple):
                        values = values.reshape(np.array(cells[::-1]) - (location != "Vertex"))
                    add_cgns_node(solution, field, "DataArray_t", values)
            if has_pointers and times is not None:
                pointers = add_cgns_node(zone, "ZoneIterativeData", "ZoneIterativeData_t")
                add_cgns_node(pointers, "FlowSolutionPointers", "DataArray_t", names)
                if points.ndim == 3:
                    names = [f"GridCoordinates{frame or ''}" for frame in range(frame_count)]
                    add_cgns_node(pointers, "GridCoordinatesPointers", "DataArray_t", names)


def _add_cgns_zone(base, name, points, cells, boundaries):
    is_structured, (node_count, dim) = isinstance(cells, tuple), points.shape[-2:]
    node_shape = np.array(cells if is_structured else [node_count])
    cell_shape = node_shape - 1 if is_structured else [len(cells)]
    zone = add_cgns_node(base, name, "Zone_t", [node_shape, cell_shape, 0 * node_shape])
    add_cgns_node(zone, "ZoneType", "ZoneType_t", "Structured" if is_structured else "Unstructured")
    for frame, position in enumerate(points.reshape(-1, node_count, dim)):
        grid = add_cgns_node(zone, f"GridCoordinates{frame or ''}", "GridCoordinates_t")
        for axis, values in zip("XYZ", position.T, strict=False):
            values = values.reshape(node_shape[::-1])
            add_cgns_node(grid, f"Coordinate{axis}", "DataArray_t", values)
    ranges, element_count = dict(boundaries), 0
    for section_name, corners in {} if is_structured else ({"cells": cells} | boundaries).items():
        element_type = {2: 3, 4: 7, 8: 17}[corners.shape[1]]  # BAR_2, QUAD_4 and HEXA_8
        section = add_cgns_node(zone, section_name, "Elements_t", [element_type, 0])
        element_range = [element_count + 1, element_count + len(corners)]
        add_cgns_node(section, "ElementRange", "IndexRange_t", element_range)
        add_cgns_node(section, "ElementConnectivity", "DataArray_t", corners.ravel() + 1)
        ranges[section_name], element_count = np.c_[element_range], element_range[1]
    conditions = add_cgns_node(zone, "ZoneBC", "ZoneBC_t")
    for boundary_name in boundaries:
        condition = add_cgns_node(conditions, boundary_name, "BC_t", "BCWall")
        add_cgns_node(condition, "PointRange", "IndexRange_t", ranges[boundary_name])
        location = "Vertex" if is_structured else "FaceCenter" if dim == 3 else "EdgeCenter"
        add_cgns_node(condition, "GridLocation", "GridLocation_t", location)
    return zone


def write_nek_field_file(
    path,
    time,
    arrays,  # {"X", "U", "P", "T" or "S02": [elements, channels, nz, ny, nx]}
    element_ids,
    dtype="<f4",
    total_count=None,
    file_index=0,
    file_count=1,
):
    """Write the header, element map and blocks of a Nek5000 `.f00001` file."""
    element_count, _, nz, ny, nx = next(iter(arrays.values())).shape
    header = (
        f"#std {dtype[-1]} {nx:2} {ny:2} {nz:2} {element_count:10} "
        f"{total_count or element_count:10} {time:20.13E} {1:9} {file_index:6} {file_count:6} "
        f"{''.join(arrays):10}{1.0:15.7E} F"
    )
    blocks = [header.ljust(132).encode(), np.array(6.54321, f"{dtype[0]}f4").tobytes()]
    blocks.append(np.asarray(element_ids, f"{dtype[0]}i4").tobytes())
    for code, values in arrays.items():
        blocks.append((values.swapaxes(0, 1) if code[0] == "S" else values).astype(dtype).tobytes())
    path.write_bytes(b"".join(blocks))


def make_spectral_points(element_counts, order=2):
    """Return the nodes of unit elements, [elements, dim, nz, ny, nx]."""
    dim = len(element_counts)
    origins = make_grid(*element_counts)[0]
    local = np.indices([order + 1] * dim)[::-1].reshape(dim, -1, order + 1, order + 1) / order
    return origins[:, :, None, None, None] + local


def write_d3plot(path, single_file=False, **arrays):
    from lasso.dyna import D3plot

    d3plot = D3plot()
    d3plot.arrays.update({name: np.asarray(values) for name, values in arrays.items()})
    d3plot.write_d3plot(str(path), single_file=single_file)
