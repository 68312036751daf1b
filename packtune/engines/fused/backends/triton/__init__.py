"""The Triton back end: an MLP's forward pass, PPO's update and the sums around them, on a GPU.

Each program of a kernel reads only its own run, so a run's bits cannot depend on its stack.
"""
