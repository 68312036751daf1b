"""What packtune adds to each of RLlib's learners."""

from functools import cache
from typing import Any

import torch
from ray.rllib.core.learner.torch.torch_learner import TorchLearner

from packtune.sweeps.devices import DTYPES, claim
from packtune.sweeps.engines.rllib.learner_thread import WatchedEvent, drain_queues
from packtune.sweeps.engines.rllib.precision import DtypeWitness, MixedPrecision
from packtune.sweeps.engines.rllib.setup import LEARNER, RunSetup

# The learner's tables of the KL coefficient and of SAC's temperature.
_ADAPTED = ("curr_kl_coeffs_per_module", "curr_log_alpha")


class LearnerAdditions(TorchLearner):
    """RLlib's own scaler clips before it unscales and hides overflows, so it is not used."""

    def build(self) -> None:
        setup = RunSetup.of(self.config)
        params, site = setup.run.config.params, setup.site
        remote = params["num_learners"] > 0
        share = 0 if remote and site.simulated else site.share
        self._claim = claim(share, site.simulated, params["precision"])
        self._finite: torch.Tensor | bool = True
        self._mixed: MixedPrecision | None = None
        self._overflowed = False
        self._watched: WatchedEvent | None = None
        super().build()
        if hasattr(self, "_learner_thread"):
            self._agg_event = self._watched = WatchedEvent(self._learner_thread)
        self._claim.confirm(next(iter(self._params.values())))
        module = self.module["default_policy"]
        if DTYPES[params["precision"]] != torch.float32:
            self._mixed = MixedPrecision(module, DTYPES[params["precision"]])
        self._witness = DtypeWitness(module)
        if remote:
            setup.seed_process(LEARNER, getattr(self, "_learner_index", 0))

    def _update(self, batch: Any) -> Any:
        try:
            return super()._update(batch)
        except Exception as error:
            if self._watched:
                self._watched.error = error
            raise

    def shutdown(self) -> None:
        super().shutdown()
        if self._watched:
            drain_queues(self)

    def compute_losses(self, **kwargs: Any) -> Any:
        losses = super().compute_losses(**kwargs)
        for loss in losses.values():
            self._finite = self._finite & loss.detach().isfinite().all()
        return losses

    def postprocess_gradients(self, gradients_dict: Any) -> Any:
        if self._mixed and self._mixed.scaled:
            self._overflowed = not self._mixed.unscale(self._params, gradients_dict)
        return gradients_dict if self._overflowed else super().postprocess_gradients(gradients_dict)

    def apply_gradients(self, gradients_dict: Any) -> None:
        if not self._overflowed:
            super().apply_gradients(gradients_dict)

    def report(self) -> dict[str, Any]:
        if self._watched:
            self._watched.raise_if_dead()
        scaled = self._mixed and self._mixed.scaled
        return {
            "finite": bool(self._finite),
            "dtype": self._witness.seen,
            "actor": self._claim.facts("learner"),
            "statistics": {"loss_scale": self._mixed.scale} if self._mixed and scaled else {},
        }

    def unsaved_state(self) -> dict[str, Any]:
        """What RLlib's own checkpoints leave out."""
        adapted = {
            table: {name: value.item() for name, value in getattr(self, table, {}).items()}
            for table in _ADAPTED
        }
        return adapted | {"scale": self._mixed and (self._mixed.scale, self._mixed.streak)}

    def restore_unsaved(self, state: dict[str, Any]) -> None:
        for table in _ADAPTED:
            for name, value in state[table].items():
                getattr(self, table)[name].data.fill_(value)
        if self._mixed:
            self._mixed.scale, self._mixed.streak = state["scale"]


@cache
def learner_class(base: type) -> type:
    return type(base.__name__, (LearnerAdditions, base), {})
