"""The training loop. `Trainer`'s methods are in call order: run, epoch, steps, backward pass, loss."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from harness.config.training import TrainingConfig
from harness.data.batch import Batch, Inputs
from harness.data.loader import BatchLoader
from harness.detector import Detector
from harness.errors import HarnessError
from harness.inference.checkpoints import copy_state_dict
from harness.inference.device import autocast, is_strictly_deterministic, seed_everything
from harness.inference.precision import enforce_float32
from harness.training.checkpoint import Checkpoint, EpochMetrics, EpochState, ExecutionMode
from harness.training.compilation import CompiledLoss, Loss, clone_new_gradients, compute_loss_terms
from harness.training.optimizer import compute_learning_rate, create_optimizer, set_learning_rate
from harness.training.trackers import Tracker
from harness.training.updates import WeightUpdater
from harness.utils.logging import format_duration, logger, show_progress
from harness.utils.signals import DeferredInterrupt, defer_interrupts

_MAX_INITIAL_EMA_SHARE = 0.05
_TRACKED_STEP_INTERVAL = 10  # reading a loss waits for the device


@dataclass
class Trainer:
    """Trains `detector` in place. It has no access to test data.

    With `compiled`, a failed step raises `CompilationError` and may leave the detector partly updated.
    """

    detector: Detector
    config: TrainingConfig
    seed: int
    train_loader: BatchLoader
    val_loader: BatchLoader
    compute_val_f1: Callable[[], float]  # scores the current weights
    compiled: bool = False
    _latest_loss: Loss = field(init=False, repr=False)  # of the last batch, for trackers

    def run(
        self, output_directory: Path, tracker: Tracker | None = None
    ) -> tuple[list[EpochMetrics], ExecutionMode]:
        """Train, resuming from any checkpoint in `output_directory`, then load the best epoch's weights."""
        optimizer = create_optimizer(self.detector, self.config.optimizer)
        checkpoint = Checkpoint(output_directory, self.detector, optimizer, self._updater)
        history, epoch_count, step_count = checkpoint.history, self.config.epochs, self._step_count
        _warn_of_slow_average(self.config.ema, epoch_count * step_count)
        if not self._is_finished(history):
            checkpoint.mode = checkpoint.mode.merge_with(
                ExecutionMode(self.compiled, is_strictly_deterministic(), not self.compiled)
            )
        if step := checkpoint.epoch_state.step:
            logger.info(f"resuming in epoch {len(history) + 1}, after step {step} of {step_count}")
        elif history:
            logger.info(f"resuming after epoch {len(history)}")
        completed_steps = len(history) * step_count + step
        # An epoch's last step is logged with its validation, which may be still to come.
        first_logged_step = completed_steps + (step < step_count)
        tracker = None if self._is_finished(history) else tracker
        with (
            tracker.open_writers(first_logged_step) if tracker else nullcontext(),
            defer_interrupts() as stop,
            show_progress(epoch_count * step_count, completed_steps) as progress,
        ):
            while not self._is_finished(history):
                history.append(metrics := self._run_epoch(checkpoint, stop, progress.advance, tracker))
                checkpoint.epoch_state = EpochState()
                if select_best_epoch(history, self.config.select) is metrics:
                    with self._updater.average.apply_to_detector():
                        checkpoint.best_weights = copy_state_dict(self.detector)
                checkpoint.write_history()
                label, score = f"epoch {metrics.epoch}/{epoch_count}", f"val F1 {metrics.val_f1:.3f}"
                losses = f"loss {metrics.train_loss:.4f}, val loss {metrics.val_loss:.4f}"
                remaining = format_duration(metrics.seconds * (epoch_count - metrics.epoch))
                progress.set_description(f"{label}, {score}")
                log = logger.debug if progress.is_visible else logger.info
                log(f"{label}, {losses}, {score}, {remaining} left")
                _save_if_needed(checkpoint, stop, force=self._is_finished(history))
        if len(history) < epoch_count:
            logger.info(f"stopped early, after epoch {len(history)} of {epoch_count}")
        self.detector.load_state_dict(checkpoint.best_weights)
        return history, checkpoint.mode

    def _is_finished(self, history: list[EpochMetrics]) -> bool:
        """Return whether all epochs have run, or early stopping applies."""
        if history and (early_stopping := self.config.early_stopping):
            best = select_best_epoch(history, "f1" if self.config.select == "f1" else "loss")
            if len(history) - best.epoch >= early_stopping.patience:
                return True
        return len(history) >= self.config.epochs

    def _run_epoch(
        self,
        checkpoint: Checkpoint,
        stop: DeferredInterrupt,
        advance: Callable[[], None],
        tracker: Tracker | None,
    ) -> EpochMetrics:
        """Train, then validate, with the averaged weights if there are any."""
        epoch, state = len(checkpoint.history) + 1, checkpoint.epoch_state
        start_time = time.monotonic() - state.seconds
        val_losses = [past.val_loss for past in checkpoint.history]

        def get_learning_rate(step: int) -> float:
            return compute_learning_rate(self.config, val_losses, step / self._step_count)

        def on_step_end() -> None:
            advance()
            state.seconds = time.monotonic() - start_time
            if state.step < self._step_count:
                if tracker and state.step % _TRACKED_STEP_INTERVAL == 0:
                    scalars = _tag_losses("step", *self._latest_loss) | {
                        "lr": get_learning_rate(state.step - 1)
                    }
                    tracker.log_step((epoch - 1) * self._step_count + state.step, scalars)
                set_learning_rate(checkpoint.optimizer, get_learning_rate(state.step))
                _save_if_needed(checkpoint, stop)

        if state.step < self._step_count:
            set_learning_rate(checkpoint.optimizer, get_learning_rate(state.step))
        train_loss = self.train_steps(checkpoint.optimizer, epoch, on_step_end, state).item()
        self._updater.check_loss_scale(epoch)
        _check_finite(train_loss, "training", epoch)
        if skipped_count := int(state.skipped_step_count):
            logger.info(f"epoch {epoch} skipped {skipped_count} of {state.step} steps after fp16 overflows")
        state.synchronize_rng(self.train_loader.device)
        try:
            # Validation changes no state, and can be slow.
            with self._updater.average.apply_to_detector(), stop.raise_immediately():
                _check_finite(val_loss := self._compute_val_loss(), "validation", epoch)
                val_f1 = self.compute_val_f1()
                image = tracker.draw_predictions(self.detector, self.val_loader) if tracker else None
        except KeyboardInterrupt:
            checkpoint.save()
            raise
        seconds = round(time.monotonic() - start_time, 3)
        terms = {name: state.compute_mean(total).item() for name, total in state.term_sums.items()}
        learning_rate = get_learning_rate(state.step - 1)
        if tracker:
            scalars = {"epoch": epoch, "lr": learning_rate, "val/loss": val_loss, "val/f1": val_f1}
            tracker.log_step(epoch * state.step, scalars | _tag_losses("train", train_loss, terms), image)
        return EpochMetrics(epoch, learning_rate, train_loss, val_loss, val_f1, seconds, terms)

    @enforce_float32()  # for the layers that opt out of autocast, such as forensic filters
    def train_steps(
        self,
        optimizer: torch.optim.Optimizer,
        epoch: int,
        on_step_end: Callable[[], None],
        state: EpochState | None = None,
    ) -> Tensor:
        """Take the steps of `epoch` from `state.step` on. Return the mean loss, without a device sync."""
        self.detector.train()
        state, device = state or EpochState(), self.train_loader.device
        state.loss_sum = state.loss_sum.to(device) if state.step else torch.zeros((), device=device)
        for batch in self.train_loader.iterate_shuffled(self.seed, epoch, self.config.augment, state.step):
            seed_everything(self.seed, epoch, state.step)
            loss, terms = self.compute_gradients(*batch)
            state.skipped_step_count = state.skipped_step_count + self._updater.apply_gradients(optimizer)
            state.add_step(loss, terms, len(batch.images), may_overflow=self.config.precision == "fp16")
            self._latest_loss = loss, terms
            on_step_end()
        return state.compute_mean(state.loss_sum)

    def compute_gradients(self, images: Tensor, masks: Tensor, inputs: Inputs) -> Loss:
        """Backpropagate the loss of one batch, in micro-batches, and return it with its terms.

        With CUDA graphs, the next call overwrites both the loss and the gradients.
        """
        if len(sizes := self.config.get_micro_batch_sizes(len(images))) == 1:
            return self._backpropagate_loss(images, masks, inputs, batch_fraction=1)
        total_loss = torch.zeros((), device=images.device)
        total_terms: dict[str, Tensor] = {}
        cloned_parameters: set[Tensor] = set()
        for micro_batch in Batch(images, masks, inputs).split(sizes):
            fraction = len(micro_batch.images) / len(images)
            loss, terms = self._backpropagate_loss(*micro_batch, fraction)
            total_loss += loss
            total_terms |= {name: total_terms.get(name, 0) + term * fraction for name, term in terms.items()}
            if self.compiled:
                clone_new_gradients(self.detector, cloned_parameters)
        return total_loss, total_terms

    def _backpropagate_loss(
        self, images: Tensor, masks: Tensor, inputs: Inputs, batch_fraction: float
    ) -> Loss:
        """Return the total loss times `batch_fraction`, which is what is backpropagated, and its terms."""
        # A short last batch occurs once per epoch, too rarely to amortize a second compilation.
        full_batch_size = min(self.train_loader.batch_size, self.train_loader.epoch_size)
        is_compiled = self.compiled and len(images) in self.config.get_micro_batch_sizes(full_batch_size)
        with self._compiled_loss.guard_step() if is_compiled else _explain_batch_norm_error(len(images)):
            with autocast(images.device, self.config.precision):
                loss, terms = (self._compiled_loss if is_compiled else self._compute_loss)(
                    images, masks, inputs
                )
            loss = loss if batch_fraction == 1 else loss * batch_fraction
            torch.autograd.backward(self._updater.scaler.scale(loss))
        return loss.detach(), terms

    def _compute_loss(self, images: Tensor, masks: Tensor, inputs: Inputs) -> Loss:
        return compute_loss_terms(self.detector, images, masks, inputs)

    @cached_property
    def _step_count(self) -> int:
        """The number of optimizer steps in an epoch."""
        return len(self.train_loader.get_batch_starts())

    @cached_property
    def _updater(self) -> WeightUpdater:
        return WeightUpdater(self.detector, self.config, self.train_loader.device)

    @cached_property
    def _compiled_loss(self) -> CompiledLoss:
        return CompiledLoss(self.detector, self.train_loader.device)

    @torch.no_grad()
    @enforce_float32()
    def _compute_val_loss(self) -> float:
        self.detector.eval()
        losses = [
            self._compute_loss(images, masks, inputs)[0] * len(images)
            for images, masks, inputs in self.val_loader.iterate_in_order()
        ]
        return torch.stack(losses).sum().item() / len(self.val_loader.subset)


def select_best_epoch(history: list[EpochMetrics], select: str) -> EpochMetrics:
    """Return the best epoch by `select`, which is "loss", "f1" or "last". Ties go to the earliest."""
    if select == "last":
        return history[-1]
    return min(history, key=lambda metrics: metrics.val_loss if select == "loss" else -metrics.val_f1)


def _save_if_needed(checkpoint: Checkpoint, stop: DeferredInterrupt, *, force: bool = False) -> None:
    """Save if due, and raise a deferred signal. Call it only between steps, when the state is consistent."""
    if force or stop.pending or checkpoint.is_save_due():
        checkpoint.save()
        stop.raise_if_requested()


def _tag_losses(prefix: str, total: Tensor | float, terms: Mapping[str, Tensor | float]) -> dict[str, float]:
    tagged_terms = {f"{prefix}/loss_{name}": float(term) for name, term in terms.items()}
    return {f"{prefix}/loss": float(total), **tagged_terms}


def _warn_of_slow_average(decay: float | None, step_count: int) -> None:
    if decay and (share := decay ** (step_count - 1)) > _MAX_INITIAL_EMA_SHARE:
        logger.info(
            f"with train.ema {decay} and {step_count} steps, the first step's weights are still {share:.0%} "
            "of the final average; lower train.ema, or train for longer"
        )


@contextmanager
def _explain_batch_norm_error(image_count: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if image_count > 1 or "more than 1 value per channel" not in str(error):
            raise
        raise HarnessError(
            "batch normalization of a 1×1 feature map cannot train on a micro-batch of one image; make "
            "train.batch at least twice train.accumulate, or use GroupNorm in that layer"
        ) from error


def _check_finite(loss: float, split: str, epoch: int) -> None:
    if not math.isfinite(loss):
        raise HarnessError(
            f"diverged: the {split} loss was {loss} in epoch {epoch}; try a lower train.optimizer.lr"
        )
