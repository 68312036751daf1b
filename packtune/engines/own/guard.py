"""Leads a trainer's process group, and kills all of it once the trial's process is gone.

It runs as a script, and knows that the trial has gone when its standard input closes.
"""

import os
import signal

if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)
