"""The replay buffers of off-policy algorithms, and the transitions that they store."""
