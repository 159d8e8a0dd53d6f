"""The training loop."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from simgnn.allocator import retain_freed_memory
from simgnn.console import log, show_progress
from simgnn.distributed import get_process_group
from simgnn.errors import InputError
from simgnn.evaluation.predictors import HORIZON
from simgnn.jit import get_thread_count
from simgnn.nn.network import EncodeProcessDecode
from simgnn.nn.processors import BUILT_IN_PROCESSORS
from simgnn.simulator.run_directory import WEIGHTS
from simgnn.training import checkpoint, schedule
from simgnn.training.checkpoint import BRANCH, CHECKPOINT, TrainingProgress
from simgnn.training.logs import write_logs
from simgnn.training.loss import BatchLoss
from simgnn.training.pushforward import PushforwardBatcher
from simgnn.training.sampler import Sampler
from simgnn.training.schedule import Budget
from simgnn.training.signals import defer_stop_signals
from simgnn.training.soap import Soap
from simgnn.training.unrolling import draw_unroll_count, unroll_to_batch
from simgnn.training.validation import Validation

_SAVE_SECONDS = 20  # between checkpoints
_LOG_STEPS = 100  # between log rows
_EXIT_SECONDS = 1.0  # reserved for the last save and the interpreter's exit


class Trainer:
    def __init__(
        self,
        run_directory: Path,
        sampler: Sampler,
        validation: Validation,
        budget: Budget,
        start_time: float,  # of the command, on `time.monotonic`
    ) -> None:
        self.run_directory, self.validation, self.budget = run_directory, validation, budget
        self.batcher, self.dynamics = PushforwardBatcher(sampler), sampler.dynamics
        self.settings, self.network = self.dynamics.config.train, self.dynamics.network
        self.optimizer = Soap(
            self.network.parameters(),
            learning_rate=self.settings.rate,
            weight_decay=self.settings.weight_decay,
            max_gradient_norm=self.settings.clip,
            precondition=self.settings.optimizer == "soap",
        )
        self.progress = TrainingProgress([budget.seconds, budget.steps])
        self.best_weights: dict[str, Tensor] = {}
        self.process_group = get_process_group()
        if saved := self.process_group.run_and_broadcast(self._load_checkpoint):
            self._restore_state(*saved)
        elif isinstance(self.network, EncodeProcessDecode):
            self.network.fit_normalizers(self.batcher.iterate_calibration_graphs())
        # The start time that the run would have if it had never been interrupted.
        self.time_origin = start_time - self.progress.seconds

    def train(self) -> None:
        """Train for the remaining budget, then load the best weights into the network."""
        if self.progress.schedule_fraction >= 1:
            log.info(
                "%s has used its whole budget. Increase minutes or steps to continue training.",
                self.run_directory,
            )
            self.process_group.run_and_broadcast(self._write_outputs)
        else:
            with (
                defer_stop_signals() as is_stop_requested,
                show_progress("Training") as report_progress,
                retain_freed_memory(),
            ):
                self._run_steps(is_stop_requested, report_progress)
                self._save_checkpoint()
                if self.progress.schedule_fraction < 1:
                    log.info(
                        "Saved at step %d. Run the same command to resume.", self.progress.step
                    )
        self.network.load_state_dict(self.process_group.run_and_broadcast(self._get_best_weights))

    def _run_steps(
        self, is_stop_requested: Callable[[], bool], report_progress: Callable[[float, str], None]
    ) -> None:
        progress, recent_losses = self.progress, deque[float](maxlen=_LOG_STEPS)
        device_label, first_step = self._describe_device(), progress.step + 1
        last_save_time = time.monotonic()
        first_step_time = update_seconds = stop_request_count = 0.0
        while progress.schedule_fraction < 1 and not stop_request_count:
            step_start_time = time.monotonic()
            self.optimizer.param_groups[0]["lr"] = schedule.compute_learning_rate(
                self.settings, progress.step, progress.schedule_fraction
            )
            local_loss, now = self._compute_gradients(), time.monotonic()
            progress.step += 1
            # The first step may have compiled kernels, so it is not timed.
            first_step_time = first_step_time or now
            mean_step_seconds = (now - first_step_time) / max(1, progress.step - first_step)
            step_seconds = now - step_start_time + update_seconds if mean_step_seconds else 0.0
            remaining_seconds = self._advance_schedule(step_seconds, mean_step_seconds)
            # All processes follow the primary's clock, and stop on a signal to any of them.
            clock_state = [progress.schedule_fraction, now - last_save_time > _SAVE_SECONDS]
            if not self.process_group.is_primary:
                clock_state = [0, 0]
            loss, (stop_request_count, progress.schedule_fraction, is_save_due) = (
                self._update_weights(local_loss, [is_stop_requested(), *clock_state])
            )
            update_seconds = time.monotonic() - now
            recent_losses.append(loss)
            mean_loss = sum(recent_losses) / len(recent_losses)
            steps_per_second = 1 / (mean_step_seconds or math.inf)
            score = self._validate_if_due(progress.step + remaining_seconds * steps_per_second)
            if score is not None or progress.step % _LOG_STEPS == 0:
                elapsed_seconds = round(now - self.time_origin, 2)
                progress.log_rows.append([progress.step, elapsed_seconds, mean_loss, score])
            if is_save_due:
                last_save_time = now
                self._save_checkpoint()
            minutes, seconds = divmod(int(remaining_seconds), 60)
            report_progress(
                progress.schedule_fraction,
                f"{device_label}  step {progress.step}  {steps_per_second:.1f} steps/s  "
                f"loss {mean_loss:.3g}  {minutes}:{seconds:02d} left",
            )

    def _describe_device(self) -> str:
        device, process_count = self.dynamics.device, self.process_group.size
        label = f"cpu ({get_thread_count()} threads)" if device.type == "cpu" else str(device)
        return f"{label} x {process_count} processes" if process_count > 1 else label

    def _compute_gradients(self) -> Tensor:
        """Sample a batch, run the backward pass and return the loss."""
        progress, step_count = self.progress, self.budget.steps
        if step_count is not None and progress.step == int(schedule.DECAY_START * step_count):
            self._save_checkpoint(BRANCH)
        # Seeding a generator for each step leaves no random state to save.
        rng = np.random.default_rng([self.settings.seed, progress.step, self.process_group.rank])
        is_buffered = self.settings.pushforward != "lagrangebench"
        use_buffer = is_buffered and progress.schedule_fraction > schedule.DECAY_START
        batch, graph_input = self.batcher.draw_batch(rng, use_buffer)
        if not is_buffered:
            unroll_count = min(draw_unroll_count(progress.step, rng), self.settings.unroll)
            unrolled = unroll_to_batch(self.batcher.sampler, batch, unroll_count, rng)
            batch, graph_input = unrolled or (batch, graph_input)
        objective = BatchLoss(self.dynamics.feature_config, batch, graph_input)
        with self._enter_training_mode(rng):
            prediction = self.dynamics.predict_frame(graph_input)
        loss = objective.compute_loss(prediction)
        loss.backward()
        self.batcher.push_forward(batch, prediction)
        return loss.detach()

    def _update_weights(
        self, local_loss: Tensor, local_status: list[float]
    ) -> tuple[float, list[float]]:
        """Step the optimizer. Return `local_loss` and `local_status`, summed over all processes.

        Raise InputError if the gradient is not finite, so that the invalid weights are not saved.
        """
        status = torch.tensor(local_status, dtype=torch.float64)
        message = torch.cat(
            [local_loss.reshape(1), status.to(local_loss.device, non_blocking=True)]
        )
        wait_for_sum = self.process_group.all_reduce_async(message)
        norm = self.optimizer.step()
        # One device-to-host copy reads the gradient norm, the loss and the status.
        gradient_norm, loss, *summed_status = torch.cat([norm[None], wait_for_sum()]).cpu().tolist()
        if not math.isfinite(gradient_norm):
            raise InputError(
                f"Training diverged at step {self.progress.step - 1}: the gradient norm is "
                f"{gradient_norm}. Lower train.rate, which is {self.settings.rate:g}."
            )
        return loss, summed_status

    @contextmanager
    def _enter_training_mode(self, rng: np.random.Generator) -> Iterator[None]:
        """Set training mode and seed torch from `rng`, for dropout and third-party modules."""
        model, device = self.dynamics.config.model, self.dynamics.device
        if not model.dropout and model.processor in BUILT_IN_PROCESSORS:
            yield
            return
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(rng.integers(2**62))
            self.network.train()
            yield
        self.network.eval()

    def _advance_schedule(self, step_seconds: float, mean_step_seconds: float) -> float:
        """Update `progress.schedule_fraction` and return the remaining seconds of training."""
        progress, budget = self.progress, self.budget
        if budget.steps is not None:
            progress.schedule_fraction = progress.step / budget.steps
            return (budget.steps - progress.step) * mean_step_seconds
        assert budget.seconds is not None
        # Reserve time for the last validation. A rollout step costs about 0.4 of a training step.
        validation_step_count = HORIZON * max(progress.validation_chunk_count, 1)
        reserved_seconds = _EXIT_SECONDS + 0.4 * mean_step_seconds * validation_step_count
        remaining_seconds = budget.seconds - self._get_elapsed_seconds() - reserved_seconds
        if remaining_seconds <= mean_step_seconds:
            progress.schedule_fraction = 1.0
        else:
            # Spread the remaining schedule over the remaining time, regardless of earlier delays.
            time_fraction = step_seconds / (step_seconds + remaining_seconds)
            progress.schedule_fraction += (1 - progress.schedule_fraction) * time_fraction
        return max(remaining_seconds, 0.0)

    def _get_elapsed_seconds(self) -> float:
        """Return the run's wall time, including that of the commands before a resume."""
        return time.monotonic() - self.time_origin

    def _validate_if_due(self, expected_step_count: float) -> float | None:
        progress = self.progress
        due_count = schedule.count_due_validations(progress.schedule_fraction)
        if due_count <= progress.validation_count or not self.process_group.is_primary:
            return None
        progress.validation_count = due_count
        if not progress.validation_chunk_count:
            step_count = self.budget.steps or expected_step_count
            progress.validation_chunk_count = self.validation.choose_chunk_count(step_count)
        score = self.validation.compute_score(self.dynamics, progress.validation_chunk_count)
        if score <= progress.best_score:
            progress.best_score = score
            self.best_weights = {
                name: values.clone() for name, values in self.network.state_dict().items()
            }
        return score

    def _get_best_weights(self) -> dict[str, Tensor]:
        """Return the weights with the best score, or the current ones before any validation."""
        return self.best_weights or self.network.state_dict()

    def _save_checkpoint(self, file_name: str = CHECKPOINT) -> None:
        self.progress.seconds = self._get_elapsed_seconds()
        queues = self.process_group.gather_objects(self.batcher.state_dict())
        if not self.process_group.is_primary:
            return
        optimizer_state = self.optimizer.state_dict()
        del optimizer_state["step"]  # stored as `progress.step`
        groups = {
            "weights": self.network.state_dict(),
            "optimiser": optimizer_state,
            "best": self.best_weights,
        }
        groups |= {f"queue{rank or ''}": queue for rank, queue in enumerate(queues)}
        checkpoint.save(self.run_directory / file_name, self.progress, groups)
        if file_name == CHECKPOINT:
            self._write_outputs()

    def _write_outputs(self) -> None:
        """Write the best weights and the logs. Both can be regenerated from the checkpoint."""
        checkpoint.write_tensors(self.run_directory / WEIGHTS, self._get_best_weights(), None)
        unix_start_time = time.time() - self._get_elapsed_seconds()
        write_logs(self.run_directory, self.progress.log_rows, unix_start_time)

    def _load_checkpoint(self) -> tuple[TrainingProgress, dict[str, dict[str, Tensor]]] | None:
        """Load the checkpoint to resume from, if any, and adapt its progress to `self.budget`."""
        if not (self.run_directory / CHECKPOINT).exists():
            return None
        progress, groups = checkpoint.load(self.run_directory / CHECKPOINT)
        # Under a new budget these remain the run's weights until the next validation.
        self.best_weights = groups.get("best", {})
        if progress.budget != self.progress.budget:
            old_step_count, step_count = progress.budget[1] or 0, self.budget.steps or 0
            is_past_branch = 0 < schedule.DECAY_START * old_step_count < progress.step
            branch_path = self.run_directory / BRANCH
            if is_past_branch and step_count > old_step_count and branch_path.exists():
                # Resuming from where the schedules diverge reproduces an uninterrupted longer run.
                progress, groups = checkpoint.load(branch_path)
            if step_count:
                fraction = progress.step / step_count
            else:
                fraction = progress.seconds / (self.budget.seconds or 1)
            progress.schedule_fraction = fraction
            if fraction < 1:  # a budget that is already exhausted resets nothing
                progress.budget, progress.best_score = self.progress.budget, math.inf
                progress.validation_count = schedule.count_due_validations(fraction)
                progress.validation_chunk_count = 0
        return progress, groups

    def _restore_state(
        self, progress: TrainingProgress, groups: dict[str, dict[str, Tensor]]
    ) -> None:
        self.progress = progress
        self.network.load_state_dict(groups["weights"])
        try:
            self.optimizer.load_state_dict(groups.get("optimiser", {}) | {"step": progress.step})
        except InputError as error:
            raise InputError(
                f"The checkpoint in {self.run_directory} is damaged. {error} Delete {CHECKPOINT} "
                "to restart training."
            ) from None
        self.batcher.load_state_dict(groups.get(f"queue{self.process_group.rank or ''}", {}))
        if progress.schedule_fraction < 1:
            log.info(
                "Resuming %s from step %d, after %.0f s.",
                self.run_directory,
                progress.step,
                progress.seconds,
            )
