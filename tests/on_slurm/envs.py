"""What the sweeps on Slurm train."""

import signal
import sys
import time
from pathlib import Path

from gymnasium.envs.classic_control import CartPoleEnv


class Braked(CartPoleEnv):
    """Slow while the file `brake` exists."""

    def __init__(self, brake):
        super().__init__()
        self.brake = Path(brake)

    def step(self, action):
        time.sleep(0.02 * self.brake.exists())
        return super().step(action)


def obliging(params, run):
    """It takes SIGTERM as its cue to end well, as many scripts do. It keeps no checkpoint."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    run.report(steps=1, score=1)
    while Path(params["brake"]).exists():
        time.sleep(0.05)
    run.report(steps=run.steps, score=2)
