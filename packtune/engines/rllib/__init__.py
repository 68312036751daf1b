"""The RLlib engine: one run a trial, on RLlib's new API stack."""
