"""Turns a spec file or dict into a validated `Spec`, with errors that give their line."""
