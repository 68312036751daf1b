"""The dtypes of the precision modes, and the rule of float16 loss scaling, for every engine."""

import torch

DTYPES = {
    "fp32": torch.float32,
    "tf32": torch.float32,
    "bf16-mixed": torch.bfloat16,
    "fp16-mixed": torch.float16,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}
# A scale halves when a gradient overflows, and doubles after this many steps without.
FIRST_SCALE, STEPS_TO_GROW = 2.0**16, 2000


def allow_tf32(*modes: str) -> None:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = "tf32" in modes


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
