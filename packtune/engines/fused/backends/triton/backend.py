"""Decides when the Triton kernels are used, and checks them. Only then is Triton imported."""

import hashlib
import os
from pathlib import Path
from typing import ClassVar

import torch

from packtune.engines.compilers import NoCompiler
from packtune.engines.fused.backends.base import KernelBackend, Workload
from packtune.engines.fused.backends.descent import GradientDescent, Loss
from packtune.engines.fused.backends.optimiser import Optimiser
from packtune.engines.fused.backends.triton.comparison import largest_differences
from packtune.engines.fused.backends.triton.shapes import (
    MAX_FEATURES,
    MAX_WIDTH,
    NO_WGMMA,
    PRODUCTS,
)
from packtune.engines.fused.nets.base import Net
from packtune.engines.process_facts import is_poisoned
from packtune.errors import describe_error, is_out_of_memory
from packtune.process_state import cache_folder

# How far the kernels may be from float32 torch, relative to the size of what is compared.
TOLERANCES = {"fp32": 2e-3, "tf32": 0.05, "bf16-mixed": 0.2, "bf16": 0.2}
# The first CUDA compute capability with TF32 products, of which the kernels' float32 is made.
_FIRST_CAPABILITY = (8, 0)
_HOPPER = 9


def _capability(workload: Workload) -> tuple[int, int]:
    """The card's compute capability. Triton's interpreter counts as the oldest card that suits."""
    device = workload.setup.device
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else _FIRST_CAPABILITY


def _user_forbids_wgmma() -> bool:
    return os.environ.get(NO_WGMMA, "").lower() in ("1", "on", "true")


class TritonBackend(KernelBackend):
    """The default for PPO with a small MLP on a GPU. Each run is one program of a kernel."""

    name = "triton"
    losses: ClassVar = frozenset({"ppo"})
    wgmma: ClassVar[bool] = True
    """Whether Triton may use Hopper's matrix instructions, on a card that has them."""
    _agreed: ClassVar[set[str]] = set()

    @classmethod
    def suits(cls, workload: Workload) -> bool:
        params, env = workload.params, workload.setup.env
        return (
            workload.setup.on_gpu_path
            and super().suits(workload)
            and params.is_all_mlp
            and not (params.layer_norm or workload.extra_loss or workload.heads.value_features)
            and env.actions != "other"
            and not params.action_mask
            and {params.precision, params.inference_precision} <= PRODUCTS.keys()
            and max(*params.fcnet_hiddens, workload.heads.outputs) <= MAX_WIDTH
            and env.observation_size <= MAX_FEATURES
            and _capability(workload) >= _FIRST_CAPABILITY
            and cls._form_suits(workload)
        )

    @classmethod
    def _form_suits(cls, workload: Workload) -> bool:
        return not _user_forbids_wgmma()

    def make_net(self) -> Net:
        try:
            from packtune.engines.fused.backends.triton import binding
        except Exception as error:
            raise NoCompiler(f"Triton did not load ({describe_error(error)})") from error
        self.compiler = binding.COMPILER + ("" if self.wgmma else " without wgmma")
        self.reductions = binding.TritonReductions()
        return binding.TritonMlp(self.workload, self.wgmma)

    @property
    def needs_one_size(self) -> bool:
        return False

    def descent(self, loss: Loss, optimiser: Optimiser, dtype: torch.dtype) -> GradientDescent:
        from packtune.engines.fused.backends.triton.binding import TritonDescent

        return TritonDescent(self.net, loss, optimiser, dtype, self.workload.params.piece_rows)

    def verify(self, loss: Loss) -> None:
        """Compare one update with torch's, once for each shape in a process."""
        work, crashed = self.workload, self._crash_marker()
        shape = repr((work.params.shared_values(), work.setup.env, self.wgmma))
        if crashed.exists():
            raise NoCompiler(f"the Triton kernels have crashed on this card, as {crashed} records")
        if shape in self._agreed:
            return
        if work.setup.device.type == "cuda":
            torch.cuda.synchronize()  # An earlier kernel's error must not be laid to these.
        try:
            differences = largest_differences(self, loss)
        except Exception as error:
            if is_poisoned():
                # Nothing can compute in this process any more. The one that retries finds this.
                crashed.parent.mkdir(parents=True, exist_ok=True)
                crashed.write_text(describe_error(error), "utf-8", "backslashreplace")
            if is_poisoned() or is_out_of_memory(error):
                raise
            raise NoCompiler(f"the Triton kernels did not run ({describe_error(error)})") from error
        modes = work.params.precision, work.params.inference_precision
        tolerance = max(TOLERANCES[mode] for mode in modes)
        for what, difference in differences.items():
            if not difference <= tolerance:
                raise NoCompiler(f"Triton and torch differ in {what}, by {difference:.2g} of it")
        self._agreed.add(shape)

    def _crash_marker(self) -> Path:
        """The file whose presence says that these kernels have crashed on this kind of card."""
        device = self.workload.setup.device
        card = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
        sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
        key = hashlib.sha256(repr([card, self.compiler, sources]).encode()).hexdigest()[:16]
        return cache_folder() / f"triton-crashed-{key}"


class TritonWithoutWgmma(TritonBackend):
    """The same kernels with Ampere's matrix instructions, for a Hopper on which they have failed.

    The assembler has known faults with `wgmma`. This form sums in another order, so it has other
    bits, and a record's `compiler` names it.
    """

    wgmma = False

    @classmethod
    def _form_suits(cls, workload: Workload) -> bool:
        return _capability(workload)[0] == _HOPPER or _user_forbids_wgmma()
