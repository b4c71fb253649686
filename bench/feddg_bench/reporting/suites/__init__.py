"""Suites: TOML files that say which runs a paper's table needs, and how it is laid out."""
