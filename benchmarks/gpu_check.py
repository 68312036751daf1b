"""Checks on a real GPU what the tests cannot. It writes one JSON result, within 8 minutes.

The parts, which gpu_parts.py lists with the most telling first, run side by side, each in a process
of its own. So the speeds in the result are rough: gpu_speed.py measures those. A part is `not run`
if it lacks a library, or if the time ends first; --only runs such parts later. The result is stored
after each part.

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
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from gpu_bench import Bench, Missing
from gpu_parts import PARTS
from timing import SIMULATED_GPU, machine

from packtune.resources.machines.cards import first_product_name

# A part that is still running by then is ended, which may take the rest of the 8 minutes.
DEADLINE_SECONDS, GRACE_SECONDS = 455, 15
# No part starts with less than this left. One that is ended before twice this has not hung.
SHORTEST_PART_SECONDS = 60
NOT_RUN, NO_TIME = "not run", "the time was over"


def run_here(name: str, scratch: Path, is_real: bool) -> dict:
    try:
        facts = PARTS[name](Bench(scratch, is_real))
    except Missing as lack:
        return {"outcome": NOT_RUN, "reason": str(lack)}
    except Exception:
        return {"outcome": "fail", "reason": traceback.format_exc(-12)}
    return {"outcome": "pass" if is_real else "simulated"} | (facts or {})


def run_apart(name: str, is_real: bool, deadline: float) -> dict:
    began = time.monotonic()
    if began > deadline - SHORTEST_PART_SECONDS:
        return {"outcome": NOT_RUN, "reason": NO_TIME}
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
        if was_late and deadline - began < 2 * SHORTEST_PART_SECONDS:
            result = {"outcome": NOT_RUN, "reason": NO_TIME}
        if answer.exists():
            result = json.loads(answer.read_text())
        if result["outcome"] == "fail":
            logs = [log, *Path(scratch).rglob("ray.log")]
            result["output"] = [each.read_text(errors="replace")[-8000:] for each in logs]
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
    parser.add_argument("--only", nargs="+", default=[""], help="the parts whose names hold these")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="at once")
    parser.add_argument("--seconds", type=float, default=DEADLINE_SECONDS, help="for all parts")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--part", help=argparse.SUPPRESS)
    options, began = parser.parse_args(), time.monotonic()
    is_real = not options.simulate
    names = [name for name in PARTS if any(each in name for each in options.only)]
    if options.part:
        result = run_here(options.part, options.out.parent, is_real)
        options.out.write_text(json.dumps(result, default=float))
        return
    for unknown in (each for each in options.only if not any(each in name for name in names)):
        parser.error(f"no part's name holds '{unknown}'")
    if is_real and not first_product_name():
        parser.error("there is no GPU; --simulate checks this script without one")
    deadline = began + options.seconds if is_real else math.inf
    parts = {name: {"outcome": NOT_RUN, "reason": "the check was cut off"} for name in names}
    whole = {"card": first_product_name() if is_real else "none: simulated", "machine": machine()}
    with ThreadPoolExecutor(options.jobs) as pool:
        running = {pool.submit(run_apart, name, is_real, deadline): name for name in names}
        for ended in as_completed(running):
            name, result = running[ended], ended.result()
            parts[name] = result
            # Where only the end of the output comes back, this line must do.
            reason = result.get("reason", "").strip().rpartition("\n")[2][:160]
            print(f"{result['outcome']:<10}{name}{reason and f' ({reason})'}", flush=True)
            whole |= {"seconds": round(time.monotonic() - began), "parts": parts}
            options.out.write_text(json.dumps(whole, indent=2))
    counts = Counter(each["outcome"] for each in parts.values())
    tally = ", ".join(f"{outcome}: {count}" for outcome, count in sorted(counts.items()))
    print(f"{tally}; in {whole['seconds']} s; see {options.out}")
    sys.exit(bool(counts["fail"]) or counts[NOT_RUN] == len(names))


if __name__ == "__main__":
    main()
