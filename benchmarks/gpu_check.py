"""Checks on a real GPU what the tests cannot. It writes one JSON result, within 8 minutes.

The parts, which gpu_parts.py has, run side by side, each in a process with a Ray of its own. So
the speeds in the result are rough: gpu_speed.py measures those. The pixel recipes need
packtune[atari,envpool], and are skipped without.

With --simulate, a GPU's code runs on the CPU under a logical GPU, for as long as that takes. That
checks these scripts, and proves nothing about a card.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpu_parts import PARTS, Bench, Missing
from timing import SIMULATED_GPU, machine

from packtune.resources.machines.cards import first_product_name

# A part that is still running by then is ended, which may take the rest of the 8 minutes.
DEADLINE_SECONDS, GRACE_SECONDS = 455, 15


def run_here(name: str, scratch: Path, is_real: bool) -> dict:
    try:
        facts = PARTS[name](Bench(scratch, is_real))
    except Missing as package:
        return {"outcome": "skipped", "reason": f"{package} is not installed"}
    except Exception:
        return {"outcome": "fail", "reason": traceback.format_exc(-3)}
    return {"outcome": "pass" if is_real else "simulated"} | (facts or {})


def run_apart(name: str, is_real: bool, deadline: float) -> dict:
    began = time.monotonic()
    if began > deadline:
        return {"outcome": "fail", "reason": "its turn did not come in time"}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        answer, log = Path(scratch, "answer.json"), Path(scratch, "output.log")
        command = [sys.executable, __file__, "--part", name, "--out", str(answer)]
        # Its own cache, so that no remembered cost or crash comes from an earlier check.
        settings = {"XDG_CACHE_HOME": f"{scratch}/cache"} | ({} if is_real else SIMULATED_GPU)
        with log.open("w") as output:
            process = subprocess.Popen(
                command + ([] if is_real else ["--simulate"]),
                stdout=output,
                stderr=output,
                env=os.environ | settings,
            )
        was_late = wait_or_end(process, deadline)
        result = {"outcome": "fail", "reason": "it ran out of time" if was_late else "it crashed"}
        if answer.exists():
            result = json.loads(answer.read_text())
        if result["outcome"] == "fail":
            logs = [log, *Path(scratch).rglob("ray.log")]
            result["output"] = [each.read_text(errors="replace")[-3000:] for each in logs]
    print(f"{result['outcome']:<10}{name}", flush=True)
    return result | {"seconds": round(time.monotonic() - began)}


def wait_or_end(process: subprocess.Popen, deadline: float) -> bool:
    """Returns whether it had to be ended. Its Ray ends with it."""
    for limit, end in [(deadline, process.terminate), (deadline + GRACE_SECONDS, process.kill)]:
        try:
            process.wait(None if math.isinf(limit) else limit - time.monotonic())
        except subprocess.TimeoutExpired:
            end()
    process.wait()
    return time.monotonic() > deadline


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulate", action="store_true")
    parser.add_argument("--only", default="", help="run the parts whose names hold this")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="at once")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--part", help=argparse.SUPPRESS)
    options, began = parser.parse_args(), time.monotonic()
    is_real, names = not options.simulate, [name for name in PARTS if options.only in name]
    if options.part:
        options.out.write_text(json.dumps(run_here(options.part, options.out.parent, is_real)))
        return
    if not names:
        parser.error(f"no part's name holds '{options.only}'")
    if is_real and not first_product_name():
        parser.error("there is no GPU; --simulate checks this script without one")
    deadline = began + DEADLINE_SECONDS if is_real else math.inf
    with ThreadPoolExecutor(options.jobs) as pool:
        results = list(pool.map(lambda name: run_apart(name, is_real, deadline), names))
    whole = {
        "card": first_product_name() if is_real else "none: simulated",
        "machine": machine(),
        "seconds": round(time.monotonic() - began),
        "parts": dict(zip(names, results, strict=True)),
    }
    options.out.write_text(json.dumps(whole, indent=2))
    failed = sum(each["outcome"] == "fail" for each in results)
    print(f"{failed} of {len(names)} parts failed, in {whole['seconds']} s; see {options.out}")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
