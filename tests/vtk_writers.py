"""Write VTK indices, partitions and XDMF for tests, following the format specifications."""

import h5py
import numpy as np
import pyvista

CELL_TYPES = {(2, 3): 5, (2, 4): 9, (3, 4): 10, (3, 8): 12}  # by dimension and corner count
INCLUDE_MESH = (
    "<xi:include xpointer=\"xpointer(/Xdmf/Domain/Grid[@GridType='Uniform'][1]"
    '/*[self::Topology or self::Geometry])"/>'
)


def make_grid(points, cells=None, cell_data=None, **point_data):
    """Return an unstructured grid, with a vertex for each point if there are no `cells`."""
    cell_type = 1 if cells is None else CELL_TYPES[points.shape[1], cells.shape[1]]
    cells = np.arange(len(points))[:, None] if cells is None else cells
    padded = np.pad(points, ((0, 0), (0, 3 - points.shape[1])))
    grid = pyvista.UnstructuredGrid({cell_type: cells}, padded)
    grid.point_data.update(point_data)
    grid.cell_data.update(cell_data or {})
    return grid


def split_grid(grid, owners, rng, ghost_array="vtkGhostType"):
    """Return a piece of `grid` for each of the cells' `owners`, with a layer of stale ghosts."""
    cells = grid.cell_connectivity.reshape(grid.n_cells, -1)
    node_owners = np.zeros(grid.n_points, int)
    node_owners[cells] = owners[:, None]
    pieces = []
    for rank in range(owners.max() + 1):
        is_near = np.isin(cells, cells[owners == rank]).any(1) | (rng.random(len(cells)) < 0.1)
        rows = rng.permutation(np.flatnonzero(is_near if ghost_array else owners == rank))
        nodes = rng.permutation(np.unique(cells[rows]))
        local = np.zeros(grid.n_points, int)
        local[nodes] = np.arange(len(nodes))
        piece = pyvista.UnstructuredGrid(
            {grid.celltypes[0]: local[cells[rows]]}, grid.points[nodes]
        )
        for source, target, indices, ranks in (
            (grid.point_data, piece.point_data, nodes, node_owners[nodes]),
            (grid.cell_data, piece.cell_data, rows, owners[rows]),
        ):
            for name, values in source.items():
                target[name] = values[indices]
                if ghost_array and values.dtype.kind == "f":
                    target[name][ranks != rank] = 0
            if ghost_array == "ghostRank":
                target[ghost_array] = np.where(ranks == rank, -1, ranks)
            elif ghost_array:
                target[ghost_array] = (ranks != rank).astype(np.uint8)
        pieces.append(piece)
    return pieces


def write_pvd(path, entries):
    """Write an index of `entries`, each a time, a file and optionally more attributes."""
    elements = "".join(
        f'<DataSet timestep="{time}" file="{file}" {" ".join(attributes)}/>'
        for time, file, *attributes in entries
    )
    path.write_text(f'<VTKFile type="Collection"><Collection>{elements}</Collection></VTKFile>')
    return path


def write_partitions(directory, container, frames, **save_options):
    """Write `frames`, each a list of pieces, as `pvtu`, `vtm` or `pvd` parts. Return the index."""
    directory.mkdir(exist_ok=True)
    entries = []
    for step, pieces in enumerate(frames):
        names = [f"piece_{rank}_{step}.vtu" for rank in range(len(pieces))]
        for name, piece in zip(names, pieces, strict=True):
            piece.save(directory / name, **save_options)
        if container == "pvd":
            entries += [(step / 4, name, f'part="{rank}"') for rank, name in enumerate(names)]
            continue
        kind, element = {
            "pvtu": ("PUnstructuredGrid", '<Piece Source="{1}"/>'),
            "vtm": ("vtkMultiBlockDataSet", '<DataSet index="{0}" name="rank{0}" file="{1}"/>'),
        }[container]
        elements = "".join(element.format(*pair) for pair in enumerate(names))
        text = f'<VTKFile type="{kind}" version="1.0"><{kind}>{elements}</{kind}></VTKFile>'
        (directory / f"step_{step}.{container}").write_text(text)
        entries.append((step / 4, f"step_{step}.{container}"))
    return write_pvd(directory / "run.pvd", entries)


class XdmfWriter:
    """Formats XDMF elements. Arrays are inline, or in `heavy.h5` if `storage` is HDF."""

    def __init__(self, directory, storage="XML"):
        self.directory, self.storage, self.arrays = directory, storage, {}

    def format_item(self, values):
        values = np.asarray(values)
        text = " ".join(map(repr, values.ravel().tolist()))
        if self.storage != "XML":
            name = f"array{len(self.arrays)}"
            self.arrays[name] = values
            text = f"heavy.h5:/{name}" if self.storage == "HDF" else f"{name}.bin"
        return (
            f'<DataItem Dimensions="{" ".join(map(str, values.shape))}" Format="{self.storage}" '
            f'NumberType="{"Float" if values.dtype.kind == "f" else "Int"}" '
            f'Precision="{values.itemsize}">{text}</DataItem>'
        )

    def format_topology(self, cells, kind="Triangle"):
        return (
            f'<Topology TopologyType="{kind}" NumberOfElements="{len(cells)}">'
            f"{self.format_item(cells)}</Topology>"
        )

    def format_mesh(self, points, cells, kind="Triangle"):
        return (
            f"{self.format_topology(cells, kind)}"
            f'<Geometry GeometryType="{"XYZ"[: points.shape[1]]}">'
            f"{self.format_item(points)}</Geometry>"
        )

    def format_attribute(self, name, values, center="Node"):
        return f'<Attribute Name="{name}" Center="{center}">{self.format_item(values)}</Attribute>'

    def format_function(self, name, element, values):  # [cells, degrees of freedom]
        """Format a function as FEniCS's `write_checkpoint` does, with its coefficients shuffled."""
        order = np.random.default_rng(0).permutation(values.size)
        offsets = np.arange(len(values) + 1) * values.shape[1]
        items = np.argsort(order), values.ravel()[order], offsets, np.arange(len(values))
        return (
            f'<Attribute ItemType="FiniteElementFunction" ElementFamily="{element[:2]}" '
            f'ElementDegree="{element[2:]}" ElementCell="triangle" Name="{name}" Center="Other">'
            f"{''.join(self.format_item(item[:, None]) for item in items)}</Attribute>"
        )

    def save(self, *grids):
        if self.storage == "HDF":
            with h5py.File(self.directory / "heavy.h5", "w") as file:
                file.update(self.arrays)
        elif self.storage == "Binary":
            for name, values in self.arrays.items():
                values.tofile(self.directory / f"{name}.bin")
        (self.directory / "run.xdmf").write_text(
            '<Xdmf Version="3.0" xmlns:xi="https://www.w3.org/2001/XInclude">'
            f"<Domain>{''.join(grids)}</Domain></Xdmf>"
        )
        return self.directory / "run.xdmf"


def format_grid(name, *children, time=None, collection=None):
    kind = f'"Collection" CollectionType="{collection}"' if collection else '"Uniform"'
    time_element = "" if time is None else f'<Time Value="{time}"/>'
    return f'<Grid Name="{name}" GridType={kind}>{time_element}{"".join(children)}</Grid>'


def format_series(name, bodies):
    """Format a temporal collection of grids with `bodies`, a quarter of a time unit apart."""
    grids = (format_grid(name, body, time=step / 4) for step, body in enumerate(bodies))
    return format_grid(name, *grids, collection="Temporal")
