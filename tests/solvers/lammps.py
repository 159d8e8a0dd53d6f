"""Run LAMMPS and LIGGGHTS, import their output with no options, and compare it with ASE's reading.

python tests/solvers/lammps.py OUTPUT_DIRECTORY

Requires `lmp`, `liggghts` and the package `ase`. ASE does not keep LIGGGHTS's identifiers, so those
dumps are compared with a parser in this file.
"""

import io
import itertools
import subprocess
import sys
from compression import zstd
from pathlib import Path

import ase.io
import numpy as np

import simgnn

MELT = """
units lj
boundary {boundary}
lattice fcc 0.8442
region box {region}
create_box 2 box
region inner block INF INF 0 2.9 0 2.9
create_atoms 1 region inner
set atom 1*20 type 2
mass * 1.0
velocity all create 1.0 87287
pair_style lj/cut 2.5
pair_coeff * * 1.0 1.0
fix 1 all nve
"""
CUBE = MELT.format(boundary="p p p", region="block -1 2 0 3 0 3")
PRISM = MELT.format(boundary="p f f", region="prism 0 3 -2 5 -2 5 1 -1 0.5")
CUSTOM = "all custom 5 run.dump id type x y z vx vy vz"
POUR = """
atom_style sphere
boundary p p fm
newton off
comm_modify vel yes
region box block 0 6 0 6 0 12
create_box 1 box
pair_style gran/hooke/history 2000 NULL 50 NULL 0.5 0
pair_coeff * *
timestep 0.002
fix 1 all nve/sphere
fix 2 all gravity 5 vector 0 0 -1
fix 3 all wall/gran hooke/history 2000 NULL 50 NULL 0.5 0 zplane 0 NULL
region slab block 1 5 1 5 6 8
fix 4 all pour 30 1 300719 vol 0.2 50 diam range 0.8 1.0 region slab
dump 1 all custom 25 run.dump id type radius x y z vx vy vz omegax omegay omegaz
run 1500
"""
# By name: the input script, the time between frames, and each trajectory's frames in the output.
LAMMPS_CASES = {
    "custom": (f"{CUBE}dump 1 {CUSTOM}\nrun 50", 0.025, None),
    "atom": (f"{CUBE}dump 1 all atom 5 run.dump\ndump_modify 1 image yes\nrun 50", 5, None),
    "time": (f"{CUBE}dump 1 {CUSTOM}\ndump_modify 1 time yes units yes\nrun 50", 0.025, None),
    "gz": (f"{CUBE}dump 1 all custom/gz 5 run.dump.gz id type xu yu zu\nrun 50", 5, None),
    "zstd": (f"{CUBE}dump 1 all custom/zstd 5 run.dump.zst id type x y z\nrun 50", 5, None),
    "files": (f"{CUBE}dump 1 all custom 5 run.*.dump id type x y z\nrun 50", 5, None),
    "xyz": (f"{CUBE}dump 1 all xyz 5 run.xyz\ndump_modify 1 element Ar Ne\nrun 50", 5, None),
    "xyz_gz": (
        f"{CUBE}dump 1 all xyz/gz 5 run.xyz.gz\ndump_modify 1 element Ar Ne\nrun 50",
        5,
        None,
    ),
    "triclinic": (f"{PRISM}dump 1 all atom 5 run.dump\nrun 50", 5, None),
    "granular": (POUR, 0.05, None),
    "reset": (
        f"{CUBE}dump 1 {CUSTOM}\nrun 50\nundump 1\nreset_timestep 20\n"
        f"dump 1 {CUSTOM}\ndump_modify 1 append yes\nrun 50",
        0.025,
        [range(11), range(11, 22)],
    ),
    "restart": (
        f"{CUBE}dump 1 {CUSTOM}\nrun 30\nwrite_restart state\nrun 20\nclear\nread_restart state\n"
        f"fix 1 all nve\ndump 1 {CUSTOM}\ndump_modify 1 append yes\nrun 40",
        0.025,
        [[*range(6), *range(11, 20)]],
    ),
}
CHUTE = """
atom_style granular
atom_modify map array
boundary f f f
newton off
communicate single vel yes
units si
region domain block -0.1 0.3 -0.1 0.1 -0.15 0.15 units box
create_box 1 domain
neighbor 0.005 bin
neigh_modify delay 0
fix m1 all property/global youngsModulus peratomtype 5.e6
fix m2 all property/global poissonsRatio peratomtype 0.45
fix m3 all property/global coefficientRestitution peratomtypepair 1 0.3
fix m4 all property/global coefficientFriction peratomtypepair 1 0.2
pair_style gran model hertz tangential history
pair_coeff * *
timestep 0.00005
fix gravity all gravity 9.81 vector 0.0 0.0 -1.0
fix cad all mesh/surface file chute.stl type 1
fix walls all wall/gran model hertz tangential history mesh n_meshes 1 meshes cad
fix pts all particletemplate/sphere 15485863 atom_type 1 density constant 2500 &
    radius constant 0.005
fix pdd all particledistribution/discrete 32452843 1 pts 1.0
region inlet block -0.05 0 -0.03 0.03 0.08 0.12 units box
fix ins all insert/pack seed 86028157 distributiontemplate pdd vel constant 0.5 0. -1.0 &
    insert_every 2000 overlapcheck yes all_in yes particles_in_region 15 region inlet
fix integrate all nve/sphere
compute contacts all pair/gran/local id force
run 1
dump 1 all custom 200 post/dump*.chute id type type x y z ix iy iz vx vy vz fx fy fz &
    omegax omegay omegaz radius
dump 2 all mesh/stl 200 post/chute*.stl
dump 3 all mesh/vtk 200 post/chute*.vtk id
dump 4 all local 200 post/contacts*.dump c_contacts[1] c_contacts[2] c_contacts[4]
run 10000 upto
"""
CORNERS = ["-0.08 -0.08 0.06", "0.2 -0.08 -0.08", "0.2 0.08 -0.08", "-0.08 0.08 0.06"]


def run_solver(program, directory, script):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "in.case").write_text(script + "\n")
    subprocess.run([program, "-in", "in.case"], cwd=directory, check=True, capture_output=True)


def read_with_ase(directory):
    """Return the frames in `directory`, each sorted by identifier."""
    files = sorted(directory.glob("run.*"), key=lambda file: (len(file.name), file.name))
    file_format = "extxyz" if ".xyz" in files[0].name else "lammps-dump-text"
    if files[0].suffix == ".zst":
        files = [io.StringIO(zstd.decompress(files[0].read_bytes()).decode())]
    return [frame for file in files for frame in ase.io.read(file, ":", file_format)]


def compare_with_ase(trajectory, frames, dt):
    frames = [frame for frame in frames if len(frame)]
    assert (trajectory.frames, trajectory.dt) == (len(frames), dt), (trajectory, len(frames))
    for index, frame in enumerate(frames):
        alive = slice(None) if trajectory.alive is None else trajectory.alive[index]
        offset = trajectory.position[index, alive] - frame.positions
        # ASE omits the cell's origin from scaled coordinates.
        assert np.abs(offset - offset[0]).max() < 1e-12
        assert not offset.any() or np.allclose(offset[0], frame.get_celldisp().ravel())
        type_pairs = set(zip(trajectory.node_type[alive], frame.numbers, strict=True))
        assert len(type_pairs) == len(set(frame.numbers)) == len(set(trajectory.node_type))
        if "velocity" in trajectory.fields:
            scale = ase.calculators.lammps.convert(1.0, "velocity", "metal", "ASE")
            velocity = trajectory.fields["velocity"][index, alive]
            np.testing.assert_allclose(velocity * scale, frame.get_velocities(), rtol=1e-12)
    if frames[0].cell.any():
        np.testing.assert_allclose(trajectory.box.period, frames[0].pbc * frames[0].cell.diagonal())


def check_lammps(root):
    for name, (script, dt, runs) in LAMMPS_CASES.items():
        run_solver("lmp", root / name, script)
        frames, trajectories = read_with_ase(root / name), simgnn.open_dataset(root / name)["train"]
        for trajectory, indices in zip(trajectories, runs or [range(len(frames))], strict=True):
            compare_with_ase(trajectory, [frames[index] for index in indices], dt)
            print(name, trajectory, *trajectory.declared.notes, sep="\n  ")
    # This version of LAMMPS has no extended XYZ dump, so ASE converts one.
    frames = read_with_ase(root / "triclinic")
    ase.io.write(root / "converted.extxyz", frames)
    (trajectory,) = simgnn.open_dataset(root / "converted.extxyz")["train"]
    compare_with_ase(trajectory, ase.io.read(root / "converted.extxyz", ":"), 5)
    print("extxyz", trajectory, *trajectory.declared.notes, sep="\n  ")


def check_liggghts(directory):
    (directory / "post").mkdir(parents=True, exist_ok=True)
    facets = "".join(
        "facet normal 0 0 1\nouter loop\n"
        + "".join(f"vertex {CORNERS[corner]}\n" for corner in corners)
        + "endloop\nendfacet\n"
        for corners in ((0, 1, 2), (0, 2, 3))
    )
    (directory / "chute.stl").write_text(f"solid chute\n{facets}endsolid chute\n")
    run_solver("liggghts", directory, CHUTE)
    files = sorted((directory / "post").glob("*.chute"), key=lambda f: (len(f.name), f.name))
    tables = [np.loadtxt(file, skiprows=9, ndmin=2) for file in files]
    for source in (directory, directory / "post"):
        (trajectory,) = simgnn.open_dataset(source)["train"]
        assert (trajectory.frames, trajectory.dt) == (len(tables), 0.01), trajectory
        for index, table in zip(itertools.count(), tables):
            table, alive = table[np.argsort(table[:, 0])], trajectory.alive[index]
            np.testing.assert_array_equal(trajectory.node_id[alive], table[:, 0])
            np.testing.assert_array_equal(trajectory.position[index, alive], table[:, 3:6])
            for name, start in (("velocity", 9), ("f", 12), ("omega", 15)):
                actual = trajectory.fields[name][index, alive]
                np.testing.assert_array_equal(actual, table[:, start : start + 3])
    print("chute", trajectory, *trajectory.declared.notes, sep="\n  ")


if __name__ == "__main__":
    check_lammps(Path(sys.argv[1]).absolute())
    check_liggghts(Path(sys.argv[1]).absolute() / "chute")
