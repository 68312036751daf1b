"""The C back ends: float32 MLPs on a CPU, in kernels that are built for the processor at hand."""
