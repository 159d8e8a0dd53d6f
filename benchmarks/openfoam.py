"""Time the OpenFOAM reader at sizes a factor of ten apart in nodes, frames and processors."""

import sys
import tempfile
import time
from pathlib import Path

from simgnn.config import DataSettings
from simgnn.formats.assembly import assemble_trajectory
from simgnn.formats.openfoam.reader import read_frames

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from openfoam_writer import CaseWriter

SIZES = (  # cells per axis, frames, processors
    ((50, 20, 20), 5, 0), ((500, 20, 20), 5, 0),
    ((10, 10, 10), 100, 0), ((10, 10, 10), 1000, 0),
    ((200, 10, 10), 5, 10), ((2000, 10, 10), 5, 100),
)  # fmt: skip

if __name__ == "__main__":
    print("| Nodes | Frames | Processors | CPU time |\n|---|---|---|---|")
    for counts, frame_count, processor_count in SIZES:
        with tempfile.TemporaryDirectory() as directory:
            writer = CaseWriter(counts, {}, "binary", processor_count)
            case, settings = writer.write_case(Path(directory), range(frame_count)), DataSettings()
            start_time = time.process_time()  # in this process, so that the parser is counted
            trajectory = assemble_trajectory(directory, read_frames(case, settings), settings)
            seconds = time.process_time() - start_time
        print(
            f"| {trajectory.nodes:,} | {frame_count} | {processor_count or 1} | {seconds:.2f} s |"
        )
