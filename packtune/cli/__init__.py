"""The `packtune` command: main.py has the commands, and the other modules what they print."""
