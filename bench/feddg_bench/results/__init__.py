"""From stored runs to frames: loading, choosing trials, selecting rounds, pairing and statistics."""
