"""Write OpenFOAM cases on a box of unit cubes, whole or decomposed into slices along x."""

import gzip
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

SIDES = ("left", "right", "floor", "lid", "back", "front")


def compute_temperature(centers, time):  # [cells, 3] -> [cells]
    return centers @ [1, 10, 100] + 1000 * time


@dataclass
class CaseWriter:
    counts: tuple = (6, 3, 1)
    # By side. The floor has the fixed temperature -1, and other walls have a zero gradient.
    patch_types: dict = field(default_factory=lambda: {"back": "empty", "front": "empty"})
    encoding: str = "ascii"  # or binary, or gzip
    processor_count: int = 0
    region: str = ""
    has_addressing: bool = True

    def write_case(self, case, times=(0, 0.1, 0.2, 0.3)):
        for rank in range(self.processor_count or 1):
            directory = case / f"processor{rank}" if self.processor_count else case
            centers, entries = self.write_mesh(directory / "constant", rank)
            for time in times:
                values = self.format_list(compute_temperature(centers, time))
                self.write_file(
                    directory / f"{time:g}" / self.region / "T",
                    "volScalarField",
                    b"dimensions [0 0 0 1 0 0 0];\ninternalField nonuniform List<scalar> %b;\n"
                    b"boundaryField\n{\n%b}" % (values, entries.encode()),
                )
        return case

    def write_mesh(self, instance, rank=0):
        """Write the mesh of one processor. Return its cell centres, and its entries for a field."""
        limits = np.linspace(0, self.counts[0], (self.processor_count or 1) + 1).astype(int)
        start, shape = limits[rank], (limits[rank + 1] - limits[rank], *self.counts[1:])
        origin, point_shape = np.array([start, 0, 0]), np.add(shape, 1)
        cells, points = (np.argwhere(np.ones(s)) for s in (shape, point_shape))
        faces, patches = defaultdict(list), self.describe_patches(rank)
        for axis, is_upper in np.ndindex(3, 2):
            normal, first, second = np.roll(np.eye(3, dtype=int), -axis, axis=0)
            offsets = np.array([0 * first, first, first + second, second])[:: 1 if is_upper else -1]
            corners = np.ravel_multi_index(
                (cells[:, None] + offsets + is_upper * normal).T, point_shape
            ).T
            rows = np.column_stack([corners, np.arange(len(cells))])
            is_outer = cells[:, axis] == is_upper * (shape[axis] - 1)
            faces[SIDES[2 * axis + is_upper]].append(rows[is_outer])
            if is_upper:
                neighbours = np.ravel_multi_index((cells[~is_outer] + normal).T, shape)
                faces["internal"].append(np.column_stack([rows[~is_outer], neighbours]))
        internal = np.concatenate(faces["internal"])
        internal = internal[np.lexsort((internal[:, 5], internal[:, 4]))]
        rows, boundary, entries = [internal[:, :5]], "", ""
        for name, (side, patch_type, text) in patches.items():
            side_rows = faces[side][0] if side else internal[:0, :5]
            boundary += f"{name} {{type {patch_type}; {text} nFaces {len(side_rows)}; "
            boundary += f"startFace {sum(map(len, rows))};}}\n"
            rows.append(side_rows)
            condition = {"wall": "zeroGradient"}.get(patch_type, patch_type)
            value = -1 if name == "floor" and patch_type == "wall" else None
            if value or patch_type.startswith("processor"):
                condition = f"{'fixedValue' if value else patch_type}; value uniform {value or 7}"
            entries += f"{name} {{type {condition};}}\n"
        rows, mesh = np.concatenate(rows), instance / self.region / "polyMesh"
        if self.encoding == "binary":
            lists = map(self.format_list, (4 * np.arange(len(rows) + 1), rows[:, :4].ravel()))
            self.write_file(mesh / "faces", "faceCompactList", b"".join(lists))
        else:
            face_list = "".join("4({} {} {} {})\n".format(*row) for row in rows.tolist())
            self.write_file(mesh / "faces", "faceList", f"{len(rows)}\n(\n{face_list})".encode())
        self.write_file(mesh / "points", "vectorField", self.format_list(points + origin + 0.0))
        self.write_file(mesh / "owner", "labelList", self.format_list(rows[:, 4]))
        self.write_file(mesh / "neighbour", "labelList", self.format_list(internal[:, 5]))
        self.write_file(
            mesh / "boundary", "polyBoundaryMesh", f"{len(patches)}\n(\n{boundary})".encode()
        )
        if self.processor_count and self.has_addressing:
            indices = np.ravel_multi_index((points + origin).T, np.add(self.counts, 1))
            self.write_file(mesh / "pointProcAddressing", "labelList", self.format_list(indices))
        return cells + origin + 0.5, entries

    def describe_patches(self, rank):
        """Return the side of the box, the type and the extra entries of each patch, by name."""
        patches = {}
        for index, side in enumerate(SIDES):
            patch_type = self.patch_types.get(side, "wall")
            text = f"neighbourPatch {SIDES[index ^ 1]};" if patch_type == "cyclic" else ""
            patches[side] = side, patch_type, text
        for side, other in (
            (("left", rank - 1), ("right", rank + 1)) if self.processor_count else ()
        ):
            is_cyclic = not 0 <= other < self.processor_count
            if not is_cyclic or patches[side][1] == "cyclic":
                patches[side] = None, *patches[side][1:]
                other %= self.processor_count
                patches[f"procBoundary{rank}to{other}" + f"through{side}" * is_cyclic] = (
                    side,
                    "processor" + "Cyclic" * is_cyclic,
                    f"myProcNo {rank}; neighbProcNo {other};" + f"referPatch {side};" * is_cyclic,
                )
        return patches

    def write_cloud(self, directory, position, ids, processors):
        """Write particles whose diameter `d` is 10 times their processor plus their identifier."""
        rows = "".join(f"({x} {y} {z}) 0\n" for x, y, z in position)
        writer, cloud = CaseWriter(), directory / self.region / "lagrangian/spray"
        writer.write_file(cloud / "positions", "Cloud<parcel>", f"{len(ids)}\n(\n{rows})".encode())
        arrays = {"origId": ids, "origProcId": processors, "d": 10.0 * processors + ids}
        for name, values in arrays.items():
            foam_class = "scalarField" if name == "d" else "labelField"
            self.write_file(cloud / name, foam_class, self.format_list(values))

    def format_list(self, values):
        if self.encoding == "binary":
            body = values.astype("<f8" if values.dtype.kind == "f" else "<i4").tobytes()
        else:
            body = "\n".join(map(str, values.tolist())).encode()
            body = body.translate(bytes.maketrans(b"[]", b"()"), b",")
        return b"\n%d\n(%b)\n" % (len(values), body)

    def write_file(self, path, foam_class, body):
        data_format = "binary" if self.encoding == "binary" else "ascii"
        header = f"version 2.0;\nformat {data_format};\nclass {foam_class};\nobject {path.name};"
        data = f"FoamFile\n{{\n{header}\n}}\n".encode() + body + b"\n"
        path.parent.mkdir(parents=True, exist_ok=True)
        if self.encoding == "gzip":
            path, data = path.with_name(f"{path.name}.gz"), gzip.compress(data)
        path.write_bytes(data)

    def write_uniform_field(self, path, value):
        """Write a scalar or vector field with a zero gradient on every patch."""
        foam_class = "volVectorField" if "(" in value else "volScalarField"
        body = f'internalField uniform {value}; boundaryField {{".*" {{type zeroGradient;}}}}'
        self.write_file(path, foam_class, f"dimensions [0 0 0 0 0 0 0];\n{body}".encode())
