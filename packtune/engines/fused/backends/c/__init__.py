"""The C back end: PPO on float32 MLPs, in a kernel that is built for the processor at hand."""
