"""Where release 2 kept what a store's plans hold today."""

from pathlib import Path

from feddg_bench.system.files import HEX


def search_files(store: Path) -> list[Path]:
    """List the files of searches. Each is read as a plan."""
    return sorted(store.glob(f"searches/{HEX * 16}.json"))


def trials_that_are_also_plain(store: Path) -> list[str]:
    return sorted(file.name for file in store.glob(f"searches/also-plain/{HEX * 16}"))
