"""Runs a dispatcher's trials as one Ray Tune experiment."""

import pickle
import tempfile
from pathlib import Path
from typing import Any

import cloudpickle
from ray import tune
from ray.tune.experiment import Trial
from ray.tune.search import Searcher

from packtune import ray_compat
from packtune.cluster.requests import TrialSource
from packtune.cluster.trainable import SweepTrial
from packtune.errors import EVICTED, says_out_of_memory
from packtune.process_state import environment
from packtune.worker.jobs import TrialFault

# The sweep folder is the only state, so Tune's own logs and snapshots are switched off.
_TUNE_SETTINGS = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_MAX_PENDING_TRIALS_PG": "100000",
    "RAY_AIR_NEW_OUTPUT": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}


class _WithDispatcher:
    """Gives Tune's searcher, stopper and callback access to the dispatcher.

    Tune pickles and copies these objects, so a pickle leaves the dispatcher out and a deep copy is
    the object itself.
    """

    dispatcher: TrialSource

    def bind(self, dispatcher: TrialSource) -> Any:
        self.dispatcher = dispatcher
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "dispatcher"}

    def __deepcopy__(self, memo: Any) -> Any:
        return self


class _Searcher(_WithDispatcher, Searcher):
    def suggest(self, trial_id: str) -> Any:
        if self.dispatcher.finished:
            return Searcher.FINISHED
        request = self.dispatcher.admit(trial_id)
        if request is None:
            return None
        return {
            "trial_spec": cloudpickle.dumps(request.trial_spec),
            "bundles": pickle.dumps(request.for_ray()),
            "jax_share": request.jax_share,
        }

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """Does nothing: `_Stopper` or `_Callback` has already told the dispatcher."""

    def save(self, checkpoint_path: str) -> None:
        """Saves nothing: what is left to do follows from the sweep folder."""


class _Callback(_WithDispatcher, tune.Callback):
    def on_step_end(self, **info: Any) -> None:
        self.dispatcher.tick()

    def on_trial_start(self, trial: Trial, **info: Any) -> None:
        self.dispatcher.started(trial.trial_id)

    def on_trial_result(self, trial: Trial, **info: Any) -> None:
        if self.dispatcher.should_divide(trial.trial_id):
            ray_compat.actor_of(trial).hand_over.remote()

    def on_trial_error(self, trial: Trial, **info: Any) -> None:
        self.dispatcher.ended(trial.trial_id, _fault_of(trial))


def _fault_of(trial: Trial) -> TrialFault:
    """Why a trial ended. Tune keeps each error as text, and pickles those of tasks and actors."""
    pickled, text = trial.pickled_error_file, trial.error_file
    fault = pickled and getattr(pickle.loads(Path(pickled).read_bytes()), "cause", None)
    if isinstance(fault, TrialFault):
        return fault
    said = Path(text).read_text("utf-8", "replace") if text else ""
    if EVICTED in said:
        return TrialFault("eviction", "Ray killed its worker because the node ran out of memory")
    if says_out_of_memory(said):
        return TrialFault("memory", "its worker process ran out of memory; see ray.log")
    return TrialFault("death", "its worker process died or did not start; see ray.log")


class _Stopper(_WithDispatcher, tune.Stopper):
    """Passes results to the dispatcher and ends trials. Tune shows it each result first."""

    def __call__(self, trial_id: str, result: Any) -> bool:
        if "report" in result:
            self.dispatcher.reported(trial_id, pickle.loads(result["report"]))
        if result["over"]:
            self.dispatcher.ended(trial_id, None)
        return bool(result["over"]) and self.dispatcher.should_end(trial_id)

    def stop_all(self) -> bool:
        return self.dispatcher.halted


def run_trials(dispatcher: TrialSource) -> None:
    """Run the dispatcher's trials until it has none left or halts. No actor outlives the call."""
    with (
        tempfile.TemporaryDirectory(prefix="packtune-") as scratch,
        environment(_TUNE_SETTINGS),
        ray_compat.tune_without_callback_tags(),
        ray_compat.tune_surviving_any_ray_error(),
    ):
        tune.run(
            SweepTrial,
            name="sweep",
            storage_path=scratch,
            search_alg=_Searcher().bind(dispatcher),
            num_samples=-1,
            stop=_Stopper().bind(dispatcher),
            callbacks=[_Callback().bind(dispatcher)],
            reuse_actors=True,
            raise_on_failed_trial=False,
            trial_dirname_creator=lambda trial: trial.trial_id,
            verbose=0,
            # In a notebook, Tune's default one would clear the cell's output, even when silent.
            progress_reporter=tune.CLIReporter(),
        )
