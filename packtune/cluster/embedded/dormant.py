"""Stands in front of one of Ray's agents, and starts it only once something calls its port.

    python dormant.py HOST:PORT SCRIPT ARGUMENT ...

A raylet must have both of its agents, and each takes a second to start. A sweep never calls the
dashboard's, which gets the port 0. It calls the other only if the user's code asks for a runtime
env. That first call is dropped, and the raylet repeats it until the agent answers.
"""

import os
import select
import socket
import sys


def main(address: str, *command: str) -> None:
    raylet, (host, _, port) = os.getppid(), address.rpartition(":")
    listeners = [socket.create_server((host, int(port)))] if int(port) else []
    while not select.select(listeners, [], [], 1)[0]:
        if os.getppid() != raylet:
            return
    python_options = sys.orig_argv[1 : -len(sys.argv)]
    os.execv(sys.executable, [sys.executable, *python_options, *command])


if __name__ == "__main__":
    main(*sys.argv[1:])
