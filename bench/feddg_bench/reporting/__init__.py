"""Tables, statistics and plots from stored records. Nothing here imports torch."""
