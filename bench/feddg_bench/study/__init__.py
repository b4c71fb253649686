"""From a study to its plan and its jobs. Whatever can be refused is refused here, before any training."""
