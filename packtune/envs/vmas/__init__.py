"""Steps VMAS's simulator in tensors: one for each run, or one for all runs of a stack."""
