"""Records, checkpoints and locks on disk."""
