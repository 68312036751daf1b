"""The private Ray that `packtune run` starts on this machine, unless it is given a cluster."""
