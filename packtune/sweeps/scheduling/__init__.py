"""Turns jobs into trials, holds them until they fit, and retries those that end in a fault."""
