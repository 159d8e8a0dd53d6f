"""The frames and nodes of a trajectory that are scored, under the run's evaluation protocol."""

from dataclasses import dataclass

import numpy as np

from simgnn.data.splits import SplitItem
from simgnn.evaluation import metrics
from simgnn.evaluation.predictors import HORIZON, Window
from simgnn.kernels.dispatch import to_numpy
from simgnn.simulator.compatibility import adapt_trajectory
from simgnn.simulator.ground_truth import find_ground_truth
from simgnn.simulator.scenario import DEFAULT_START_FRAME, Scenario
from simgnn.simulator.simulator import Simulator
from simgnn.simulator.stepper import Stepper

_MESHGRAPHNETS_START_FRAME = 2  # its code drops frame 0, and starts from the state at frame 1


@dataclass(frozen=True, eq=False)
class ScoredCase:
    scenario: Scenario
    start: int  # the first predicted frame of the whole rollout
    single_steps: list[Window]
    chunks: list[Window]
    free_mask: np.ndarray  # [nodes] bool; all false if no motion is predicted
    field_masks: dict[str, np.ndarray]  # each [nodes] bool; only fields that can be scored


def load_scored_case(simulator: Simulator, item: SplitItem) -> ScoredCase | None:
    """Read `item` and check its initial state. Return None if it has no frame to score."""
    metadata = simulator.metadata
    truth = find_ground_truth(adapt_trajectory(item.entry.read(), metadata), metadata)
    if truth is None or truth.frames < 2:
        return None
    is_meshgraphnets = simulator.config.evaluation.protocol == "meshgraphnets"
    history = _MESHGRAPHNETS_START_FRAME if is_meshgraphnets else DEFAULT_START_FRAME
    scenario = Scenario(metadata, truth.window(max(0, item.first - history), item.stop))
    frame_count = scenario.frame_count
    start = min(history, frame_count - 1)
    masks = {
        name: mask
        for name in metadata.get_fields("state", "output")
        if name in truth.fields and (mask := metrics.get_predicted_node_mask(scenario, name)).any()
    }
    if is_meshgraphnets:  # every score is a prefix of one rollout, over all nodes
        single_steps, chunks = [(start, 1)], [(start, min(HORIZON, frame_count - start))]
        masks = {name: np.ones_like(mask) for name, mask in masks.items()}
    else:
        single_steps = [(frame, 1) for frame in range(start, frame_count)]
        chunks = metrics.list_chunks(frame_count)
    stepper = Stepper(simulator.dynamics, [scenario], [start])
    stepper.enable_monitoring()
    return ScoredCase(scenario, start, single_steps, chunks, to_numpy(stepper.state.free), masks)
