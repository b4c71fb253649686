"""Planning a sweep, and mapping one function over its jobs."""
