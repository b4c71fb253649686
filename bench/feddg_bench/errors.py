"""The errors that users see, and help with wording them."""

import difflib
from collections.abc import Iterable, Sequence
from pathlib import Path


class InputError(ValueError):
    """Bad input. The message names the cause and the remedy."""


class RunError(RuntimeError):
    """A training failed. The other trainings of its study are stored."""


class Diverged(RunError):
    """A training's numbers went bad. It would do so again on any machine, so it is never retried."""


class NeedsPixels(RunError):
    """A part has reached for the images or the backbone, and the run has only their cached features."""

    def __init__(self, use: str) -> None:
        super().__init__(
            f"The method {use}, but this run reads cached features. Set needs_pixels = True in its class."
        )
        self.use = use


def unknown(kind: str, name: str, valid: Iterable[str]) -> InputError:
    """Word the error for a name that isn't valid, with the nearest one that is."""
    names = list(valid)
    by_case = {candidate.casefold(): candidate for candidate in names}
    nearest = difflib.get_close_matches(name.casefold(), by_case, n=1, cutoff=0.5)
    hint = f" Did you mean '{by_case[nearest[0]]}'?" if nearest else ""
    choices = f" Valid: {first_few(names, 40)}." if names else " There are none."
    return InputError(f"Unknown {kind} '{name}'.{hint}{choices}")


def missing(kind: str, path: Path) -> InputError:
    """Point at the first part of the path that doesn't exist, and at its nearest sibling."""
    absent = next((part for part in [*reversed(path.parents), path] if not part.exists()), path)
    try:
        siblings = {entry.name.casefold(): entry for entry in absent.parent.iterdir()}
    except OSError:
        siblings = {}
    nearest = difflib.get_close_matches(absent.name.casefold(), siblings, n=1)
    hint = f" Did you mean '{siblings[nearest[0]] / path.relative_to(absent)}'?" if nearest else ""
    return InputError(f"The {kind} '{path}' does not exist.{hint}")


def first_few(items: Sequence[object], most: int = 5, separator: str = ", ") -> str:
    """Join the first items for a message, and count the rest."""
    shown = separator.join(str(item) for item in items[:most])
    return shown + (f"{separator}and {len(items) - most} more" if len(items) > most else "")
