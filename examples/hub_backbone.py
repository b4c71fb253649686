"""A vision model of Hugging Face's `transformers` as the backbone. It needs `pip install transformers`.

bench run --plugin examples/hub_backbone.py --methods fedavg --dataset pacs --preset probe --set backbone=hub
"""

from dataclasses import dataclass

from torch import Tensor, nn

from feddg_bench import Backbone


class FirstToken(nn.Module):
    """Gives a transformer's class token, as a plain tensor."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model(pixel_values=images).last_hidden_state[:, 0]


@dataclass(frozen=True)
class Hub(Backbone):
    """A pretrained vision transformer. Set `mean` and `std` for one that doesn't use ImageNet's."""

    repository: str = "facebook/dinov2-small"
    revision: str = "main"  # Give a commit, so that the weights can't change under a run's id.

    def build(self) -> nn.Module:
        from transformers import AutoModel

        return FirstToken(AutoModel.from_pretrained(self.repository, revision=self.revision))
