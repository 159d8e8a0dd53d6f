"""Sweep an OpenFOAM case over inflow speed and obstacle position, and learn it.

Needs blockMesh, potentialFoam and icoFoam on the PATH (Debian: apt install openfoam).

python examples/openfoam_sweep.py [OUTPUT_DIRECTORY] [MINUTES]
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import simgnn

LENGTH, HEIGHT, OBSTACLE_SIZE, CELL_SIZE = 1.2, 0.4, 0.08, 0.016
VELOCITY_SOLVER = "{solver PBiCGStab; preconditioner DILU; tolerance 1e-7; relTol 0;}"
PRESSURE_SOLVER = "{solver PCG; preconditioner DIC; tolerance 1e-6; relTol 0;}"
SHARED_FILES = {
    "system/controlDict": "application icoFoam; startFrom startTime; startTime 0; stopAt endTime;"
    "endTime 2.4; deltaT 0.004; writeControl timeStep; writeInterval 5; writeFormat binary;",
    "system/fvSchemes": "ddtSchemes {default backward;} gradSchemes {default Gauss linear;}"
    "divSchemes {default Gauss linear;} laplacianSchemes {default Gauss linear corrected;}"
    "interpolationSchemes {default linear;} snGradSchemes {default corrected;}",
    "system/fvSolution": f'solvers {{"(p|pFinal|Phi)" {PRESSURE_SOLVER} U {VELOCITY_SOLVER}}}'
    "PISO {nCorrectors 2;} potentialFlow {nNonOrthogonalCorrectors 0;}",
    "constant/transportProperties": "nu [0 2 -1 0 0 0 0] 1e-3;",
}


def format_block_mesh_dict(x, y):
    """Describe a channel of 3 x 3 blocks. The middle one, at (`x`, `y`), is the obstacle."""
    xs, ys = (
        [0, x - OBSTACLE_SIZE / 2, x + OBSTACLE_SIZE / 2, LENGTH],
        [0, y - OBSTACLE_SIZE / 2, y + OBSTACLE_SIZE / 2, HEIGHT],
    )
    vertices = " ".join(f"({a} {b} {z})" for z in (0, 0.01) for b in ys for a in xs)
    hexes, faces = "", {"inlet": "", "outlet": "", "walls": "", "obstacle": ""}
    for i, j in np.ndindex(3, 3):
        quad_corners = [4 * j + i, 4 * j + i + 1, 4 * j + i + 5, 4 * j + i + 4]
        if (i, j) == (1, 1):
            patches = ["obstacle"] * 4
        else:
            corners = " ".join(str(k + z) for z in (0, 16) for k in quad_corners)
            cell_counts = (
                round((xs[i + 1] - xs[i]) / CELL_SIZE),
                round((ys[j + 1] - ys[j]) / CELL_SIZE),
            )
            hexes += f"hex ({corners}) ({cell_counts[0]} {cell_counts[1]} 1) simpleGrading (1 1 1) "
            patches = [
                "walls" * (j == 0),
                "outlet" * (i == 2),
                "walls" * (j == 2),
                "inlet" * (i == 0),
            ]
        for patch, a, b in zip(patches, quad_corners, np.roll(quad_corners, -1), strict=True):
            if patch:
                faces[patch] += f"({a} {b} {b + 16} {a + 16})"
    boundary = " ".join(
        f"{name} {{type patch; faces ({patch_faces});}}" for name, patch_faces in faces.items()
    )
    return f"vertices ({vertices}); blocks ({hexes}); edges (); boundary ({boundary});"


def run_case(case_directory, speed, x, y):
    empty_patch = "defaultFaces {type empty;}"
    files = SHARED_FILES | {
        "system/blockMeshDict": format_block_mesh_dict(x, y),
        "0/U": "dimensions [0 1 -1 0 0 0 0]; internalField uniform (0 0 0); boundaryField {"
        f"inlet {{type fixedValue; value uniform ({speed} 0 0);}} outlet {{type zeroGradient;}}"
        f'"(walls|obstacle)" {{type fixedValue; value uniform (0 0 0);}} {empty_patch}}}',
        "0/p": "dimensions [0 2 -2 0 0 0 0]; internalField uniform 0; boundaryField {"
        "outlet {type fixedValue; value uniform 0;}"
        f'"(inlet|walls|obstacle)" {{type zeroGradient;}} {empty_patch}}}',
    }
    for name, text in files.items():
        foam_class = {"0/U": "volVectorField", "0/p": "volScalarField"}.get(name, "dictionary")
        (case_directory / name).parent.mkdir(parents=True, exist_ok=True)
        header = f"FoamFile\n{{version 2.0; format ascii; class {foam_class}; "
        header += f"object {Path(name).name};}}\n"
        (case_directory / name).write_text(header + text.replace(";", ";\n"))
    environment = {"WM_PROJECT_DIR": "/usr/share/openfoam"} | os.environ
    with (case_directory / "log").open("w") as log:
        for program in ("blockMesh", "potentialFoam", "icoFoam"):
            subprocess.run(
                [program, "-case", case_directory], stdout=log, env=environment, check=True
            )


output_directory = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/openfoam").resolve()
minutes = float(sys.argv[2]) if len(sys.argv) > 2 else 5
rng, rows = np.random.default_rng(0), ["case,split,inflow"]
for case_index, split in enumerate(["train"] * 10 + ["valid", "test"]):
    speed, x, y = rng.uniform([0.8, 0.2, 0.14], [1.2, 0.4, 0.26]).round(3)
    if not (output_directory / f"sweep/case{case_index}/2.4").exists():
        run_case(output_directory / f"sweep/case{case_index}", speed, x, y)
    rows.append(f"case{case_index},{split},{speed}")
(output_directory / "cases.csv").write_text("\n".join(rows) + "\n")

simgnn.save(
    simgnn.open_dataset(output_directory / "sweep", cases=output_directory / "cases.csv"),
    output_directory / "sweep.h5",
)
simulator = simgnn.train(output_directory / "sweep.h5", output_directory / "run", minutes=minutes)

reference = simgnn.open_dataset(output_directory / "sweep.h5")["test"][0]
predicted = simulator.rollout(reference.window(0, 1), steps=50)  # uses only the first frame
simgnn.export(predicted, output_directory / "predicted.vtkhdf")
reference_velocity = reference.fields["U"]
for name, velocity in (
    ("model", predicted.fields["U"][1:]),
    ("first frame held", reference_velocity[0]),
):
    rmse = np.square(velocity - reference_velocity[1:51]).mean() ** 0.5
    print(f"50-step velocity RMSE, {name}: {rmse:.4f}")
