"""The round loop, and what it runs on."""
