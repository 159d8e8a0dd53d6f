"""Run the comparison of `peer.py` on a CUDA device. Usage: gpu.py PEER_PYTHON [NODES...]."""

import sys
import tempfile
from pathlib import Path

import torch
from peer import format_ratio, measure_peer, measure_simgnn
from timing import format_table

BUDGET_SECONDS = 0.4  # per measurement
# Each column's heading, the peer's task and simgnn's task.
COLUMNS = (
    ("Forward", "forward", "forward"),
    ("Training step", "train", "train"),
    ("Training step, the peer in bf16", "train bf16", "train"),
    ("Default rollout step", "forward", "default"),
)

if __name__ == "__main__":
    node_counts = [int(size) for size in sys.argv[2:]] or (1_000, 10_000, 100_000)
    cases = [(node_count, scene) for node_count in node_counts for scene in ("2D", "3D", "mesh")]
    with tempfile.TemporaryDirectory() as directory:
        files = [Path(directory, f"{index}.npz") for index in range(len(cases))]
        simgnn_results = [
            measure_simgnn(*case, BUDGET_SECONDS, file, "cuda")
            for case, file in zip(cases, files, strict=True)
        ]
        print(*simgnn_results, sep="\n", file=sys.stderr)
        torch.cuda.empty_cache()
        peer_results = measure_peer(sys.argv[1], files, BUDGET_SECONDS, True, "cuda")
    rows = [
        [
            f"{node_count:,}, {scene}",
            *(
                format_ratio(peer_result[peer_task], simgnn_result[simgnn_task], "ms")
                for _, peer_task, simgnn_task in COLUMNS
            ),
            format_ratio(peer_result["train"], simgnn_result["train"], "mb"),
        ]
        for (node_count, scene), simgnn_result, peer_result in zip(
            cases, simgnn_results, peer_results, strict=True
        )
    ]
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; peer / simgnn, ms")
    print(format_table(["Nodes", *(name for name, _, _ in COLUMNS), "Training step, MB"], rows))
