"""Run small OpenFOAM cases, import each with no options, and compare it with its ASCII files.

python tests/solvers/openfoam.py OUTPUT_DIRECTORY [CASE]...

Needs OpenFOAM and mpirun on the PATH (Debian: apt install openfoam). The reference reader shares
no code with simgnn or VTK. It reads a copy that OpenFOAM has reconstructed and converted to ASCII.
"""

import os
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
from scipy.spatial import cKDTree

import simgnn

ENVIRONMENT = {
    "WM_PROJECT_DIR": "/usr/share/openfoam",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
} | os.environ
PARALLEL = "mpirun --oversubscribe -np 3 {} -parallel"
SOLVER = "{solver PBiCGStab; preconditioner diagonal; tolerance 1e-7; relTol 0;}"
SYSTEM_FILES = {
    "fvSchemes": "ddtSchemes {default Euler;} gradSchemes {default Gauss linear;}"
    "divSchemes {default Gauss linear;} laplacianSchemes {default Gauss linear corrected;}"
    "interpolationSchemes {default linear;} snGradSchemes {default corrected;}",
    "fvSolution": f'solvers {{".*" {SOLVER}}} PISO {{nCorrectors 2; pRefCell 0; pRefValue 0;}}'
    "PIMPLE {nCorrectors 2; correctPhi no;}",
    "decomposeParDict": "numberOfSubdomains 3; method simple; coeffs {n (3 1 1);}",
}
SNAPPY_DICT = """castellatedMesh true; snap true; addLayers false; mergeTolerance 1e-6;
geometry {ball {type searchableSphere; centre (0.7 0.5 0.5); radius 0.2;}}
castellatedMeshControls {maxLocalCells 100000; maxGlobalCells 100000; minRefinementCells 0;
nCellsBetweenLevels 1; features (); refinementSurfaces {ball {level (2 2);}} refinementRegions {}
resolveFeatureAngle 30; locationInMesh (0.11 0.12 0.13); allowFreeStandingZoneFaces true;}
snapControls {nSmoothPatch 3; tolerance 2; nSolveIter 30; nRelaxIter 5;}
addLayersControls {relativeSizes true; layers {} expansionRatio 1; finalLayerThickness 0.3;
minThickness 0.1;}
meshQualityControls {#includeEtc "caseDicts/meshQualityDict"
nSmoothScale 4; errorReduction 0.75;}"""


def write_files(case, files):
    for name, text in files.items():
        foam_class = "volVectorField" if name.endswith("/U") else "volScalarField"
        foam_class = foam_class if name.startswith("0/") else "dictionary"
        header = f"version 2.0; format ascii; class {foam_class}; object {Path(name).name};"
        (case / name).parent.mkdir(parents=True, exist_ok=True)
        (case / name).write_text(f"FoamFile\n{{{header}}}\n{text}\n".replace(";", ";\n"))


def run_commands(case, *commands):
    with (case / "log").open("a") as log:
        for command in commands:
            subprocess.run(
                command.split(), cwd=case, stdout=log, stderr=log, env=ENVIRONMENT, check=True
            )


def write_channel(case, counts=(40, 20, 1), is_cyclic=False, output="writeFormat ascii;"):
    """Write a channel of 2 x 1 x 1 with a moving lid. It is 2D if it has one cell along z."""
    vertices = " ".join(f"({x} {y} {z})" for z in (0, 1) for y in (0, 1) for x in (0, 2))
    inlet, outlet = (f"cyclic; neighbourPatch {name}" for name in ("outlet", "inlet"))
    patches = {
        "inlet": (inlet if is_cyclic else "patch", "(0 4 6 2)"),
        "outlet": (outlet if is_cyclic else "patch", "(1 3 7 5)"),
        "floor": ("wall", "(0 1 5 4)"),
        "lid": ("wall", "(2 6 7 3)"),
        "sides": ("empty" if counts[2] == 1 else "wall", "(0 2 3 1) (4 5 7 6)"),
    }
    boundary = " ".join(f"{k} {{type {t}; faces ({faces});}}" for k, (t, faces) in patches.items())
    constraints = 'cyclic {type cyclic;} empty {type empty;} "proc.*" {type processor;}'
    inflow = "" if is_cyclic else "inlet {type fixedValue; value uniform (1 0 0);}"
    outflow = "" if is_cyclic else "outlet {type zeroGradient;}"
    write_files(case, {f"system/{name}": text for name, text in SYSTEM_FILES.items()} | {
        "system/controlDict": "application icoFoam; startFrom startTime; startTime 0;"
        "stopAt endTime; endTime 0.05; deltaT 0.005; writeControl timeStep; writeInterval 2;"
        f"writePrecision 9; {output}",
        "system/blockMeshDict": f"vertices ({vertices}); boundary ({boundary}); blocks "
        f"(hex (0 1 3 2 4 5 7 6) ({' '.join(map(str, counts))}) simpleGrading (1 1 1));",
        "constant/transportProperties": "transportModel Newtonian; nu 0.05;",
        "constant/turbulenceProperties": "simulationType laminar;",
        "0/U": "dimensions [0 1 -1 0 0 0 0]; internalField uniform (0 0 0); boundaryField {"
        f'".*" {{type noSlip;}} lid {{type fixedValue; value uniform (2 0 0);}}'
        f"{inflow} {outflow} {constraints}}}",
        "0/p": "dimensions [0 2 -2 0 0 0 0]; internalField uniform 0; boundaryField {"
        f'".*" {{type zeroGradient;}} {constraints}'
        + ("}" if is_cyclic else "outlet {type fixedValue; value uniform 0;}}"),
    })  # fmt: skip


def run_vorticity(case):
    write_channel(case)
    run_commands(case, "blockMesh", "icoFoam", "postProcess -func vorticity")


def run_refined(case, directions="tan1 tan2"):
    write_channel(case, output="writeFormat ascii; writeCompression on;")
    write_files(case, {
        "system/topoSetDict": "actions ({name fine; type cellSet; action new; source sphereToCell;"
        "origin (0.7 0.3 0.5); radius 0.4;});",
        "system/refineMeshDict": "set fine; coordinateSystem global; useHexTopology true;"
        f"globalCoeffs {{tan1 (1 0 0); tan2 (0 1 0);}} directions ({directions});"
        "geometricCut false; writeMesh false;",
    })  # fmt: skip
    run_commands(case, "blockMesh", "topoSet", "refineMesh -overwrite", "icoFoam")


def run_cyclic(case):
    write_channel(case, is_cyclic=True, output="writeFormat binary;")
    run_commands(case, "blockMesh", "decomposePar", PARALLEL.format("icoFoam"))


def run_snappy(case, is_meshed_in_parallel=False):
    write_channel(case, (16, 8, 8), output="writeFormat binary;")
    write_files(case, {"system/snappyHexMeshDict": SNAPPY_DICT})
    if is_meshed_in_parallel:
        run_commands(case, "blockMesh", "decomposePar -copyZero")
        run_commands(case, PARALLEL.format("snappyHexMesh -overwrite"))
    else:
        run_commands(case, "blockMesh", "snappyHexMesh -overwrite", "decomposePar")
    run_commands(case, PARALLEL.format("icoFoam"))


def run_moving(case):
    write_channel(case)
    write_files(case, {
        "constant/dynamicMeshDict": "dynamicFvMesh dynamicMotionSolverFvMesh; solver solidBody;"
        "solidBodyMotionFunction rotatingMotion; origin (0 0 0); axis (0 0 1); omega 1;"
    })  # fmt: skip
    run_commands(case, "blockMesh", "pimpleFoam")


def run_regions(case):
    """Conduct heat from a hot solid to a cold one."""
    write_channel(case, (16, 8, 8))
    shutil.rmtree(case / "0")
    boxes = {"hot": "(0 0 0) (0.75 1 1)", "cold": "(0.75 0 0) (2 1 1)"}
    actions = " ".join(
        f"{{name {name}; type cellZoneSet; action new; source boxToCell; box {box};}}"
        for name, box in boxes.items()
    )
    write_files(case, {"system/topoSetDict": f"actions ({actions});"})
    run_commands(case, "blockMesh", "topoSet", "splitMeshRegions -cellZones -overwrite")
    for name, temperature in (("hot", 400), ("cold", 300)):
        write_files(case, {f"system/{name}/{k}": text for k, text in SYSTEM_FILES.items()} | {
            "constant/regionProperties": "regions (fluid () solid (hot cold));",
            "constant/g": "dimensions [0 1 -2 0 0 0 0]; value (0 0 0);",
            f"constant/{name}/thermophysicalProperties": "thermoType {type heSolidThermo;"
            "mixture pureMixture; transport constIso; thermo hConst; equationOfState rhoConst;"
            "specie specie; energy sensibleEnthalpy;} mixture {specie {molWeight 50;}"
            "transport {kappa 2;} thermodynamics {Hf 0; Cp 1;} equationOfState {rho 1;}}",
            f"0/{name}/p": "dimensions [1 -1 -2 0 0 0 0]; internalField uniform 1e5;"
            'boundaryField {".*" {type calculated; value uniform 1e5;}}',
            f"0/{name}/T": f"dimensions [0 0 0 1 0 0 0]; internalField uniform {temperature};"
            'boundaryField {".*" {type zeroGradient;} ".*_to_.*" {Tnbr T; kappaMethod solidThermo;'
            "type compressible::turbulentTemperatureCoupledBaffleMixed; value $internalField;}}",
        })  # fmt: skip
    run_commands(case, "chtMultiRegionFoam")


def read_list(text, width):
    """Parse the list or the uniform value at the start of `text`."""
    count = 1 if text.startswith("uniform") else int((match := re.search(r"(\d+)\s*[({]", text))[1])
    start = 0 if text.startswith("uniform") else match.end()
    count = 1 if text[start - 1] == "{" else count
    numbers = re.findall(r"-?\d[\d.e+-]*", text[start:])[: count * width]
    return np.array(numbers, float).reshape(count, width)


def read_body(path):
    return path.read_text().split("}", 1)[1]


def read_reference(case, time, region, names):
    """Return the points, which of them are on a physical patch, and the fields at the points."""
    mesh = case / "constant" / region / "polyMesh"
    moved_points = case / time / region / "polyMesh/points"
    points = read_list(read_body(moved_points if moved_points.exists() else mesh / "points"), 3)
    faces = [
        list(map(int, f.split())) for f in re.findall(r"\(([\d\s]+)\)", read_body(mesh / "faces"))
    ]
    owner, neighbour = (
        read_list(read_body(mesh / k), 1).astype(int)[:, 0] for k in ("owner", "neighbour")
    )
    patches = {
        name: dict(re.findall(r"(\w+)\s+(\w+);", body))
        for name, body in re.findall(r"(\w+)\s*\{(.*?)\}", read_body(mesh / "boundary"), re.S)
    }
    # The two sides of a cyclic channel are one set of nodes.
    is_cyclic = patches.get("inlet", {}).get("type") == "cyclic"
    keys = (
        [(round(x % 2, 6), round(y, 6), z) for x, y, z in points]
        if is_cyclic
        else range(len(points))
    )
    node_cells, fields = defaultdict(set), {}
    for face, cell in [*zip(faces, owner, strict=True), *zip(faces, neighbour, strict=False)]:
        for node in face:
            node_cells[keys[node]].add(cell)
    for name in names:
        text = (case / time / region / name).read_text()
        width = 3 if "volVectorField" in text else 1
        values = read_list(re.split(r"internalField\s+", text)[1], width)
        values, patch_values = (
            np.broadcast_to(values, (max(*owner, *neighbour) + 1, width)),
            defaultdict(list),
        )
        for patch, entries in patches.items():
            if entries["type"] in ("empty", "cyclic"):
                continue
            indices = int(entries["startFace"]) + np.arange(int(entries["nFaces"]))
            keywords = patch, r'_to_\.\*"' if "_to_" in patch else patch, r'"\.\*"'
            matches = (re.search(rf"{k}\s*\{{(.*?)\n\s*\}}", text, re.S) for k in keywords)
            body = next(filter(None, matches))[1]
            face_values = values[owner[indices]] * ("noSlip" not in body)
            if match := re.search(r"\svalue\s+", body):
                entry = body[match.end() :]
                face_values[:] = values[0] if entry[0] == "$" else read_list(entry, width)
            for index, value in zip(indices, face_values, strict=True):
                for node in faces[index]:
                    patch_values[keys[node]].append(value)
        fields[name] = np.array(
            [np.mean(patch_values.get(k) or values[list(node_cells[k])], axis=0) for k in keys]
        )
    return points, np.array([key in patch_values for key in keys]), fields


def make_ascii_copy(case):
    copy = case.with_name(f"{case.name}_ascii")
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(case, copy)
    if any(copy.glob("processor0")) and not any(copy.glob("*/*/*/pointProc*")):
        run_commands(copy, "reconstructParMesh -constant")
    if any(copy.glob("processor*")):
        run_commands(copy, "reconstructPar -withZero")
    for directory in copy.glob("processor*"):
        shutil.rmtree(directory)
    for entry in ("writeFormat -set ascii", "writeCompression -set off"):
        run_commands(copy, f"foamDictionary system/controlDict -entry {entry}")
    regions = [f"-region {mesh.parent.name}" for mesh in copy.glob("constant/*/polyMesh")]
    run_commands(copy, *(f"foamFormatConvert {region}" for region in regions or [""]))
    return copy


def compare_case(case, copy, region):
    """Print the largest difference from the reference, relative to each array's magnitude."""
    settings = {"data.part": region} if region else {}
    trajectory = simgnn.open_dataset(case, settings=settings)["train"][0]
    times = sorted((path.name for path in copy.glob("[0-9]*")), key=float)
    assert (trajectory.frames, trajectory.dt) == (len(times), 0.01), trajectory
    names = {path.name for path in (copy / "0" / region).iterdir() if path.is_file()}
    names &= {path.name for path in (copy / times[-1] / region).iterdir()}
    assert set(trajectory.fields) == names, (trajectory, names)
    differences = defaultdict(float)
    for frame, time in enumerate(times):
        points, is_boundary, expected = read_reference(copy, time, region, names)
        actual = {"position": trajectory.position} | trajectory.fields
        actual = {name: values[min(frame, len(values) - 1)] for name, values in actual.items()}
        position = np.pad(actual["position"], ((0, 0), (0, 3 - trajectory.dim)))
        nodes = cKDTree(points).query(position)[1]
        is_kept = (points[:, 2] < 1e-6) | (trajectory.dim == 3)
        is_kept &= (points[:, 0] < 2 - 1e-6) | ~trajectory.box.periodic[0]
        assert sorted(nodes) == np.flatnonzero(is_kept).tolist()
        assert np.array_equal(trajectory.build_mesh().boundary[0], is_boundary[nodes])
        assert np.array_equal(trajectory.node_type != 0, is_boundary[nodes])
        for name, values in (expected | {"position": points}).items():
            padded = np.pad(actual[name], ((0, 0), (0, values.shape[1] - actual[name].shape[1])))
            difference = np.abs(padded - values[nodes]).max() / (np.abs(values).max() or 1)
            differences[name] = max(differences[name], difference)
    print(case.name, region, trajectory, {k: f"{v:.1e}" for k, v in differences.items()})
    assert max(differences.values()) < 1e-6


CASES = {
    "vorticity": run_vorticity,
    "refined": run_refined,
    "cyclic": run_cyclic,
    "moving": run_moving,
    "snappy": run_snappy,
    "snappy_parallel": partial(run_snappy, is_meshed_in_parallel=True),
    "regions": run_regions,
}

if __name__ == "__main__":
    for case_name in sys.argv[2:] or CASES:
        case_directory = Path(sys.argv[1]).resolve() / case_name
        if not (case_directory / "finished").exists():
            shutil.rmtree(case_directory, ignore_errors=True)
            CASES[case_name](case_directory)
            (case_directory / "finished").touch()
        ascii_copy = make_ascii_copy(case_directory)
        for mesh_directory in list(ascii_copy.glob("constant/*/polyMesh")) or [None]:
            region_name = mesh_directory.parent.name if mesh_directory else ""
            compare_case(case_directory, ascii_copy, region_name)
