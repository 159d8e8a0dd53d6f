"""Time PhysicsNeMo's MeshGraphNet on saved graphs. `peer.py` and `gpu.py` run this script."""

import json
import sys

import numpy as np
import torch
from physicsnemo.models.meshgraphnet import MeshGraphNet
from timing import measure_time_and_memory
from torch_geometric.data import Data


def measure_graph(file: str, device: str, budget: float, train: bool) -> dict:
    saved = {name: torch.from_numpy(values).to(device) for name, values in np.load(file).items()}
    nodes, edge_features, edge_index = saved["nodes"], saved["edge_features"], saved["pairs"].long()
    block_count, output_width = saved["sizes"].tolist()
    model = MeshGraphNet(
        nodes.shape[1],
        edge_features.shape[1],
        output_width,
        processor_size=block_count,
        do_concat_trick=True,
    ).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)

    def forward() -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=bool(suffix)):
            return model(nodes, edge_features, Data(edge_index=edge_index, num_nodes=len(nodes)))

    def run_training_step() -> None:
        optimizer.zero_grad()
        forward().float().square().mean().backward()
        optimizer.step()

    results, supports_bf16 = {}, device == "cuda" or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    for suffix in ("", " bf16") if train and supports_bf16 else ("",):
        # The first call on a graph compiles code. Compilation is not timed for either library.
        torch.no_grad()(forward)()
        results[f"forward{suffix}"] = measure_time_and_memory(
            torch.no_grad()(forward), budget, device
        )
        if train:
            results[f"train{suffix}"] = measure_time_and_memory(run_training_step, budget, device)
    return results


if __name__ == "__main__":
    device, thread_count, budget, train, *files = sys.argv[1:]
    torch.set_num_threads(int(thread_count))
    print(json.dumps([measure_graph(file, device, float(budget), train == "1") for file in files]))
