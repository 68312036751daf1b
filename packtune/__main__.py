"""Starts the `packtune` command. Its signals are set up before anything slow is imported."""

import atexit
import gc
import io
import os
import signal
import sys


def _use_utf8() -> None:
    """Specs and reports are UTF-8 in every locale, and so is what the command prints."""
    # Under ASCII, Python can neither open a file nor pass an argument whose name has an accent.
    # Only a new interpreter can change that, and workers and scripts inherit the variable.
    if sys.getfilesystemencoding() == "ascii" and os.environ.get("PYTHONUTF8") != "1":
        os.execve(
            sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"PYTHONUTF8": "1"}
        )
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


def main() -> None:
    _use_utf8()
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
