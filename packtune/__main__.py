"""Starts the `packtune` command. Its signals are set up before anything slow is imported."""

import atexit
import gc
import signal
import sys


def main() -> None:
    # Specs and reports are UTF-8 in every locale, and so is what the command prints.
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    stop_signals = (signal.SIGINT, signal.SIGTERM)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Held back until the imports are done, since a library may swallow what is raised in them.
    signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals)
    from packtune.cli.main import main as command
    from packtune.output import own_process

    own_process()
    # Python's last collections would spend half a second on what the process is about to drop.
    atexit.register(gc.freeze)
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, stop_signals)
        command()
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
