"""Extends RLlib's learners with GPU shares, mixed precision, seeding and failure checks."""

import contextlib
import queue
import threading
from functools import cache
from typing import Any

import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.learner.torch.torch_learner import TorchLearner

from packtune.engines.devices import set_up_device
from packtune.engines.precision import DTYPES
from packtune.engines.rllib.precision import DtypeRecorder, MixedPrecision
from packtune.engines.rllib.setup import LEARNER, RunSetup
from packtune.ray_compat import LearnerHooks

# The learner's tables of the KL coefficient and of SAC's temperature.
_ADAPTED = ("curr_kl_coeffs_per_module", "curr_log_alpha")


class WatchedEvent(threading.Event):
    """Replaces the event on which an APPO or IMPALA learner's `update` waits for its thread.

    If the thread has died, `wait` raises its error rather than block for ever.
    """

    def __init__(self, thread: threading.Thread) -> None:
        super().__init__()
        self._thread = thread
        self.error: BaseException = RuntimeError("the learner thread has ended")

    def raise_if_dead(self) -> None:
        if not self._thread.is_alive():
            raise self.error

    def wait(self, timeout: float | None = None) -> bool:
        while not super().wait(0.2):
            self.raise_if_dead()
        return True


class LearnerAdditions(LearnerHooks, TorchLearner):
    """Adds the GPU share, mixed precision, seeding and a check for NaN to an RLlib learner.

    RLlib's own loss scaler clips before it unscales and hides overflows, so it is not used.
    """

    def build(self) -> None:
        setup = RunSetup.of(self.config)
        params, allocation = setup.run.params, setup.allocation
        remote = params.num_learners > 0
        share = 0 if remote and allocation.simulated else allocation.share
        self._process = set_up_device(share, allocation.simulated, params.precision)
        self._finite: torch.Tensor | bool = True
        self._mixed: MixedPrecision | None = None
        self._overflowed = False
        self._watched: WatchedEvent | None = None
        super().build()
        if self.learning_thread:
            self._watched = WatchedEvent(self.learning_thread)
            self.wait_for_thread_with(self._watched)
        self._process.confirm(next(iter(self.trainable_weights.values())))
        module = self.module[DEFAULT_MODULE_ID]
        if DTYPES[params.precision] != torch.float32:
            self._mixed = MixedPrecision(module, DTYPES[params.precision])
        self._dtype_recorder = DtypeRecorder(module)
        if remote:
            setup.seed_process(LEARNER, self.index_in_group)

    def on_update_error(self, error: Exception) -> None:
        if self._watched:
            self._watched.error = error

    def shutdown(self) -> None:
        """Also drop waiting batches, which the GPU loaders' endless threads keep on the card."""
        super().shutdown()
        for waiting in self.learning_thread_queues if self._watched else ():
            with contextlib.suppress(queue.Empty):
                for _ in range(waiting.qsize()):  # APPO's buffer blocks when it is empty.
                    waiting.get_nowait()

    def compute_losses(self, **kwargs: Any) -> Any:
        losses = super().compute_losses(**kwargs)
        for loss in losses.values():
            self._finite = self._finite & loss.detach().isfinite().all()
        return losses

    def postprocess_gradients(self, gradients_dict: Any) -> Any:
        if self._mixed and self._mixed.scaled:
            self._overflowed = not self._mixed.unscale(self.trainable_weights, gradients_dict)
        return gradients_dict if self._overflowed else super().postprocess_gradients(gradients_dict)

    def apply_gradients(self, gradients_dict: Any) -> None:
        if not self._overflowed:
            super().apply_gradients(gradients_dict)

    def report(self) -> dict[str, Any]:
        """Tell the trainer whether this learner's losses were finite, and how it ran."""
        if self._watched:
            self._watched.raise_if_dead()
        scaled = self._mixed and self._mixed.scaled
        return {
            "finite": bool(self._finite),
            "dtype": self._dtype_recorder.seen,
            "actor": self._process.facts("learner"),
            "statistics": {"loss_scale": self._mixed.scale} if self._mixed and scaled else {},
        }

    def unsaved_state(self) -> dict[str, Any]:
        """The state that RLlib's own checkpoints leave out: adapted coefficients and loss scale."""
        adapted = {
            table: {name: value.item() for name, value in getattr(self, table, {}).items()}
            for table in _ADAPTED
        }
        return adapted | {"scale": self._mixed and (self._mixed.scale, self._mixed.streak)}

    def restore_unsaved(self, state: dict[str, Any]) -> None:
        """Load what `unsaved_state` returned."""
        for table in _ADAPTED:
            for name, value in state[table].items():
                getattr(self, table)[name].data.fill_(value)
        if self._mixed:
            self._mixed.scale, self._mixed.streak = state["scale"]


@cache
def learner_class(base: type) -> type:
    """A subclass of an algorithm's RLlib learner with `LearnerAdditions` mixed in."""
    return type(base.__name__, (LearnerAdditions, base), {})
