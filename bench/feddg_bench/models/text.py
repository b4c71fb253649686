"""Classifying by text: CLIP's text encoder, and the head that compares images with the classes' prompts."""

import logging
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from feddg_bench.data.cache import read_note, write_note
from feddg_bench.errors import InputError
from feddg_bench.models.clip import about_clip, is_exported, text_tower
from feddg_bench.system.files import json_digest

log = logging.getLogger(__name__)

_CPU = torch.device("cpu")
_START_AND_END_TOKENS = 2


@cache
def _tokenizer() -> Any:
    from open_clip.tokenizer import SimpleTokenizer

    return SimpleTokenizer()


class ClipText:
    """The engine's `TextEncoder`. It loads the tower when that is first needed, and runs it in float32."""

    def __init__(self, file: Path | None) -> None:
        assert file
        self._file, self._about = file, about_clip(file)
        self.logit_scale = self._about.logit_scale
        self._most_tokens = self._about.config["text_cfg"].get("context_length", 77) - _START_AND_END_TOKENS
        self._last_scored: tuple[Tensor, Tensor] | None = None

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def features(self, texts: Sequence[str]) -> Tensor:
        name = json_digest([self._about.config, self._about.text_sha256, list(texts)])[:24]
        note = None if is_exported(self._file) else self._file.with_name(f"texts-{name}.note")
        if note and (stored := read_note(note)):
            return torch.tensor(stored)
        with torch.no_grad():
            features = self.encode([self.embed(text) for text in texts])
        if note:
            write_note(note, features.tolist())
        return features

    def embed(self, text: str) -> Tensor:
        return self._tower(_CPU).token_embedding(torch.tensor(_tokenizer().encode(text), dtype=torch.long))

    def encode(self, sequences: Sequence[Tensor]) -> Tensor:
        if (longest := max(map(len, sequences))) > self._most_tokens:
            raise ValueError(f"a text has {longest} tokens, and CLIP reads at most {self._most_tokens}")
        tower, tokenizer = self._tower(sequences[0].device), _tokenizer()
        start, end = (
            tower.token_embedding.weight[at] for at in (tokenizer.sot_token_id, tokenizer.eot_token_id)
        )
        tokens = nn.utils.rnn.pad_sequence(
            [torch.cat([start[None], sequence, end[None]]) for sequence in sequences], batch_first=True
        )
        ends = [len(sequence) + 1 for sequence in sequences]
        if torch.is_grad_enabled():
            return _run(tower, tokens, ends)
        # An evaluation asks for the same texts with each batch.
        last = self._last_scored
        if not (last and last[0].device == tokens.device and torch.equal(last[0], tokens)):
            last = self._last_scored = tokens, _run(tower, tokens, ends)
        return last[1].clone()

    def check(self, texts: Sequence[str]) -> None:
        """Refuse the classes' prompts if one is too long."""
        for text in texts:
            if (tokens := len(_tokenizer().encode(text))) > self._most_tokens:
                raise InputError(
                    f"The prompt '{text}' has {tokens} tokens, and CLIP reads at most {self._most_tokens}."
                    " Shorten it."
                )

    def _tower(self, device: torch.device) -> Any:
        return text_tower(self._file, self._about.text_sha256, device)


def _run(tower: Any, tokens: Tensor, ends: Sequence[int]) -> Tensor:
    """Run the tower on as many positions as there are. It is causal, so later ones would change nothing."""
    length = tokens.shape[1]
    mask = tokens.new_full((length, length), -torch.inf).triu(1)
    states = tower.transformer(tokens + tower.positional_embedding[:length], attn_mask=mask)
    at_ends = tower.ln_final(torch.stack([own[end] for own, end in zip(states, ends, strict=True)]))
    projection = tower.text_projection
    return F.normalize(projection(at_ends) if isinstance(projection, nn.Linear) else at_ends @ projection)


def warn_of_namesakes(classes: Sequence[str], words: Sequence[str]) -> None:
    """Name the classes that CLIP can't tell apart. ImageNet's usual names have some."""
    first_with: dict[tuple[int, ...], str] = {}
    for name, own in zip(classes, words, strict=True):
        if (first := first_with.setdefault(tuple(_tokenizer().encode(own)), name)) != name:
            log.warning(
                f"The classes {first} and {name} both read as '{own}', so a text head can't tell them apart."
                " --class-names can give one of them other words."
            )


def prompts(prompt: str, classes: Sequence[str]) -> list[str]:
    return [prompt.replace("{}", words) for words in classes]


class TextHead(nn.Module):
    """The logits are CLIP's scale times the cosine between the features and each class's text feature."""

    weight: Tensor

    def __init__(self, texts: Tensor, logit_scale: float) -> None:
        super().__init__()
        self.out_features, self.in_features = texts.shape
        self.register_buffer("weight", logit_scale * texts, persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        return F.normalize(features, dim=-1) @ self.weight.T
