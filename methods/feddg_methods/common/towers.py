"""What the methods that leave both of CLIP's towers frozen have in common."""

from feddg_bench import Setup, TextEncoder


def frozen_text_encoder(setup: Setup) -> TextEncoder:
    """Return the text encoder, and refuse settings that would train the image tower."""
    if setup.settings.train not in ("head", "adapter"):
        raise ValueError(f"it leaves CLIP frozen, and train={setup.settings.train} doesn't")
    assert setup.text
    return setup.text
