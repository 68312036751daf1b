"""Stands in front of Ray's worker script in a Slurm job, and has the worker outlive SIGTERM.

    python steadfast.py SCRIPT ARGUMENT ...

Slurm sends that signal to every process of a job, and a trial must live on until it has saved.
"""

import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    # A worker gets the driver's import path only later.
    sys.path.insert(0, root := str(Path(__file__).parents[3]))
    from packtune.process_state import outlive_sigterm
    from packtune.ray_compat import without_rays_signal_handlers

    sys.path.remove(root)
    outlive_sigterm()
    del sys.argv[0]
    with without_rays_signal_handlers():
        runpy.run_path(sys.argv[0], run_name="__main__")
