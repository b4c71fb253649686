"""Zero-shot CLIP: each image goes to the class whose prompt is nearest to it.

It has no search space, because choosing a prompt by the sources' labels would no longer be zero-shot.
"""

from dataclasses import dataclass

from torch import nn

from feddg_bench import Method, Network, Setup


@dataclass(frozen=True)
class ZeroShot(Method):
    """Not trained: CLIP as it is, with a prompt for each class."""

    name = "zero-shot"
    title = "Zero-shot"
    citation = "Radford et al., ICML 2021"
    needs_text = True
    trains = False

    def build(self, model: Network, setup: Setup) -> Network:
        model.feature_adapter = nn.Identity()
        return model
