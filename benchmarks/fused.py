"""Time five fused gated blocks of width 64 against their torch reference, in one process."""

import torch
from models import prepare_particle_case
from timing import format_table, measure_seconds


def time_blocks(particle_count: int, fused: bool) -> tuple[int, float, float]:
    dynamics, state, _ = prepare_particle_case(
        particle_count, 2, model={"fused": fused, "blocks": 5, "width": 64}
    )
    model = dynamics.config.model
    edges = dynamics.build_graph(state).graph.edge_sets["radius"].edges
    nodes = torch.randn(particle_count, model.width, requires_grad=True)
    edge_latent = torch.randn(len(edges), model.edge_width, requires_grad=True)

    def run_blocks() -> torch.Tensor:
        latent = nodes
        for block in dynamics.network.blocks:
            latent, _ = block(latent, [edge_latent], [edges])
        return latent.sum()

    run_blocks().backward()  # compiles
    return (
        len(edges),
        measure_seconds(torch.no_grad()(run_blocks)),
        measure_seconds(lambda: run_blocks().backward()),
    )


if __name__ == "__main__":
    rows = []
    for particle_count in (1_000, 10_000):
        (edge_count, *fused_times), (_, *reference_times) = (
            time_blocks(particle_count, fused) for fused in (True, False)
        )
        pairs = zip(reference_times, fused_times, strict=True)
        cells = [
            f"{1e3 * reference:.1f} / {1e3 * fused:.1f} = **{reference / fused:.1f}x**"
            for reference, fused in pairs
        ]
        rows.append([f"{particle_count:,}", f"{edge_count:,}", *cells])
    print(f"{torch.get_num_threads()} threads; reference / fused, in milliseconds\n")
    print(format_table(["Particles", "Edges", "Forward", "Forward and backward"], rows))
