"""One run a trial on RLlib's new API stack."""
