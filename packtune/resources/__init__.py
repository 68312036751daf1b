"""Plans how runs are packed into trials, and trials onto a cluster's CPUs, GPUs and memory.

Imports neither Ray nor torch.
"""
