"""PromptFL: the clients learn the vectors that stand before each class's name in CLIP's prompt.

Departure: the server averages this round's clients. As we read the authors' code, it takes the last
client's vectors. Their script also has random crops and flips, and 20 rounds of 5 epochs, with a warm-up
epoch at 1e-5 and a cosine over the 5 local epochs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from feddg_bench import Method, Network, Search, Setup, TextEncoder
from feddg_methods.common.towers import frozen_text_encoder


class PromptHead(nn.Module):
    """Zero-shot's logits, with the learned context and then each class's ending as its text."""

    endings: Tensor

    def __init__(self, text: TextEncoder, context: Tensor, endings: Sequence[Tensor]) -> None:
        super().__init__()
        self.text, self.context = text, nn.Parameter(context)
        self.register_buffer("endings", torch.cat(list(endings)), persistent=False)
        self.lengths = list(map(len, endings))
        with torch.no_grad():  # This also refuses a context that makes a text too long.
            self.out_features, self.in_features = self.texts().shape

    def texts(self) -> Tensor:
        return self.text.encode([torch.cat([self.context, own]) for own in self.endings.split(self.lengths)])

    def forward(self, features: Tensor) -> Tensor:
        return self.text.logit_scale * F.normalize(features, dim=-1) @ self.texts().T


@dataclass(frozen=True)
class PromptFL(Method):
    """Learns the prompt of a frozen CLIP."""

    citation = "Guo et al., 2023"
    needs_text = True
    stack_order = -3
    default_settings = {"optimizer": "sgd", "lr": 1e-3, "lr_schedule": "cosine"}

    context: PositiveInt | Literal["prompt"] = 16
    """That many random vectors replace the prompt's words before the class, or those words are the start."""

    search_space = {"lr": Search.log(2e-4, 1e-2), "context": Search.choice(4, 16)}

    def build(self, model: Network, setup: Setup) -> Network:
        text, (before, after) = frozen_text_encoder(setup), setup.settings.prompt.split("{}")
        context = text.embed(before)
        if self.context != "prompt":
            context = 0.02 * torch.randn(self.context, context.shape[1])
        if not len(context):
            raise ValueError("its prompt has no words before {} to start from")
        model.feature_adapter = nn.Identity()
        model.head = PromptHead(text, context, [text.embed(name + after) for name in setup.classes])
        return model

    def table_note(self) -> str:
        if self.context == "prompt":
            return "PromptFL starts from its prompt's words before the class."
        return f"PromptFL learns {self.context} vectors in place of its prompt's words before the class."
