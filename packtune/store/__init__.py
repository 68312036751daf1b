"""The sweep folder: its storage, manifest, records, checkpoints, lock and migrations.

Imports neither Ray nor torch.
"""
