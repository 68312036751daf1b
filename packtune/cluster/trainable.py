"""The Tune trainable. One class serves every engine, so an actor can take any next trial."""

import contextlib
import gc
import pickle
import re
import time
from typing import TYPE_CHECKING, Any

import ray

from packtune.engines.process_facts import is_poisoned
from packtune.errors import EVICTED, ProcessKilled, SweepError, describe_error, out_of_memory_cause
from packtune.process_state import collection_paused, importing
from packtune.resources.jax_share import limit_jax
from packtune.worker.jobs import FaultKind, TrialFault, TrialSpec, describe_shortage

# A new actor imports Tune here, which is a fifth of its start-up.
with collection_paused():
    from ray import tune

if TYPE_CHECKING:
    from packtune.worker.work import Work

# A trial idles while the driver takes in its result, so a step holds many iterations.
STEP_SECONDS, IDLE_SECONDS = 2.0, 0.05


class SweepTrial(tune.Trainable):
    """The actor of one trial: it trains or measures its `TrialSpec`'s runs, or plays its matches.

    The driver imports this too, so torch is imported only once an actor needs it.
    """

    _training: "Work | None" = None

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        return tune.PlacementGroupFactory(pickle.loads(config["bundles"]), strategy="PACK")

    def setup(self, config: dict[str, Any]) -> None:
        # First, since the user's code may start JAX as the trial is unpickled.
        limit_jax(config.pop("jax_share"))
        # Taken out, because Tune sends the config back with every result.
        with importing():
            self._trial_spec: TrialSpec = pickle.loads(config.pop("trial_spec"))
        self._over = self._asked_to_hand_over = False

    def hand_over(self) -> None:
        """Ask the trial to give up its runs, so that the driver can split them over two trials.

        At its next step it saves them and ends, provided that they can resume exactly.
        """
        self._asked_to_hand_over = True

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        self.setup(new_config)
        return True

    def step(self) -> dict[str, Any]:
        """Train for a while, and report progress. Any error comes out as a `TrialFault`.

        Only the driver ends a trial, so one whose work is over idles until it does. The report is
        pickled, which keeps Tune from flattening and copying it key by key.
        """
        if self._over:
            time.sleep(IDLE_SECONDS)
            return {"over": True}
        try:
            return self._advance()
        except Exception as error:
            with contextlib.suppress(Exception):
                self._close(save=False)
            raise _as_fault(error) from error

    def _advance(self) -> dict[str, Any]:
        with importing():
            from packtune.worker.work import start_work

        # The first step only starts, so that the driver soon learns which cards the trial got.
        seconds = STEP_SECONDS if self._training else 0
        self._training = self._training or start_work(self._trial_spec, self.trial_id)
        if self._asked_to_hand_over:
            self._asked_to_hand_over = False
            self._training.hand_over()
        self._training.advance(seconds)
        self._over = self._training.done
        result = {"over": self._over, "report": pickle.dumps(self._training.report())}
        if self._over:
            self._close(save=False)
            if is_poisoned():
                # Tune never reuses the actor of a trial that has raised.
                raise RuntimeError("a CUDA error has left its process unable to compute")
        return result

    def cleanup(self) -> None:
        """Save the unfinished runs. Tune calls this between two steps, on a trial that it stops."""
        self._close(save=True)

    def _close(self, save: bool) -> None:
        training, self._training = self._training, None
        if training:
            training.close(save)
        del training
        if self._trial_spec.gpus:
            gc.collect()  # Hands the card's memory back before the next trial's cap is set.


def _as_fault(error: Exception) -> TrialFault:
    root = error.cause if isinstance(error, ray.exceptions.RayTaskError) else error
    if isinstance(root, SweepError):
        return TrialFault("storage", str(root))
    if isinstance(root, ProcessKilled):
        return TrialFault("death", str(root))
    if cause := out_of_memory_cause(error):
        kind: FaultKind = "eviction" if EVICTED in str(cause) else "memory"
        return TrialFault(kind, describe_shortage(cause))
    # A process that cannot compute any more is as good as dead.
    has_died = isinstance(root, ray.exceptions.RayError) or is_poisoned()
    # What follows a CUDA error's name is torch's general advice.
    message = re.split(" Search for `| CUDA kernel errors might", describe_error(root))[0]
    return TrialFault("death" if has_died else "error", message)
