"""Tries an env before a sweep starts, to learn its facts and find its faults."""
