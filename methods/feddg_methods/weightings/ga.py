"""Generalization Adjustment: more weight for clients that the merged model serves worst.

Departures: weights are clipped at 0 in every variant; a degenerate update is skipped and logged; the
released code's fixed 1/3 is 1/M; and the rule for partial participation is ours, as the paper has none.
The round is selected by validation scores weighted by size, where the released code uses GA's weights.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from feddg_bench import Federation, Search, Weighting


@dataclass(frozen=True)
class GA(Weighting):
    """Moves weight towards clients with a large generalization gap."""

    citation = "Zhang et al., CVPR 2023"
    shares = "one validation gap a round"
    compared_with = ("size", "uniform")

    variant: Literal["paper", "supplement", "released"] = "paper"
    step: NonNegativeFloat | None = None
    metric: Literal["auto", "loss", "error"] = "auto"

    search_space = {"step": Search.times(0.2, 4)}

    def __post_init__(self) -> None:
        if self.step is None:
            object.__setattr__(self, "step", 0.2 if self.variant == "released" else 0.05)

    def table_note(self) -> str:
        return f"GA: the {self.variant} variant, with step {self.step}."

    def weights(self, federation: Federation) -> Tensor:
        return federation.memory.setdefault("a", torch.ones_like(federation.sizes) / len(federation.sizes))

    def observe(self, federation: Federation) -> None:
        a = federation.memory["a"]
        reports = federation.gaps(self.gap_metric(federation))
        reporting = list(reports)
        gaps = torch.tensor(list(reports.values()), dtype=torch.float64)
        # The participants trade weight among themselves, and the others keep theirs.
        held = a[reporting].sum()
        adjusted = self.adjust(a[reporting] / held, gaps, self.step_size(federation)) if held > 0 else None
        if adjusted is None:
            federation.log(f"GA kept its weights: the gaps {gaps.tolist()} give no update.")
        else:
            a[reporting] = held * adjusted

    def adjust(self, a: Tensor, gaps: Tensor, step: float) -> Tensor | None:
        """Return the weights `a` moved along the gaps and scaled to sum to 1, or None if they can't be."""
        if self.variant == "paper":
            gaps = gaps - gaps.mean()
        scale = gaps.abs().max() if self.variant == "released" else gaps.max()
        if not gaps.isfinite().all() or scale <= 1e-12:
            return None
        b = (a + step * gaps / scale).clamp(0, 1 if self.variant == "released" else None)
        return b / b.sum() if b.sum() > 0 else None

    def step_size(self, federation: Federation) -> float:
        """Return d for the round that will use the new weights."""
        r, rounds, participants = federation.round + 1, federation.rounds, len(federation.cohort)
        step = self.step or 0.0
        if self.variant == "released":
            return step / participants * (1 - (r - 2) / rounds)
        decay = 1 - r / rounds if self.variant == "paper" else 1
        return step * decay * federation.domains / participants

    def gap_metric(self, federation: Federation) -> Literal["loss", "error"]:
        """Return what the gaps are measured in."""
        if self.metric != "auto":
            return self.metric
        # A fraction of a domain has too few validation images for an error rate.
        whole_domains = (
            len(federation.cohort) + federation.dropped == len(federation.sizes) == federation.domains
        )
        return "error" if self.variant == "released" and whole_domains else "loss"
