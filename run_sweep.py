#!/usr/bin/env python3
"""The `packtune` command, from a checkout."""

from packtune.__main__ import main

if __name__ == "__main__":
    main()
