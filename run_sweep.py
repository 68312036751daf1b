#!/usr/bin/env python3
"""The `packtune` command, from a checkout."""

from packtune.cli.main import main

if __name__ == "__main__":
    main()
