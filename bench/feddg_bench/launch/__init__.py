"""Seeing a plan's jobs to their end: on this machine, on Ray or on Slurm."""
