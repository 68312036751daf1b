"""An off-policy algorithm's rounds on a GPU: a few CUDA graphs, with all counters on the device."""
