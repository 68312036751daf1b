"""Slurm: asking it for a job, keeping that job going, and a Ray on the job's nodes."""
