"""From files as users have them to batches on the training device."""
