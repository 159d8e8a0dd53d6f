"""Fill the kernel cache with the variants that only tests and presets use, one dtype per process.

Otherwise both test workers would compile each of them at the same time.
"""

from concurrent.futures import ProcessPoolExecutor

import torch
from synthetic import make_gas, make_heat_trajectory, make_untrained_simulator


def compile_variants(dtype):
    for data, preset in (
        (make_gas(), "default"),
        (make_gas(), "gns"),
        (make_heat_trajectory(), "default"),
    ):
        simulator = make_untrained_simulator([data], preset, dtype, model__blocks=1)
        dynamics, state = simulator.dynamics, simulator.create_stepper(data).step()
        dynamics.network(dynamics.build_graph(state).graph).sum().backward()


if __name__ == "__main__":
    with ProcessPoolExecutor(2) as pool:
        list(pool.map(compile_variants, (torch.float32, torch.float64)))
