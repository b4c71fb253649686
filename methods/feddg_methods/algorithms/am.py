"""Amplitude mix: blend the Fourier amplitudes of images in one batch, and keep each image's phase.

Departure: the paper mixes across domains. As in GA's code, this mixes within a client, on normalised
images, and doesn't clip.
"""

from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from feddg_bench import Batch, Client, Method, Network, Search
from feddg_methods.common.feature_styles import happens


def mix_amplitudes(images: Tensor, partners: Tensor, own_share: Tensor) -> Tensor:
    """Return images that keep `own_share` of their amplitude, and take the rest from their partner's."""
    spectrum = torch.fft.rfft2(images)
    amplitude = spectrum.abs()
    mixed = torch.lerp(amplitude[partners], amplitude, own_share.view(-1, 1, 1, 1))
    return torch.fft.irfft2(torch.polar(mixed, spectrum.angle()), s=images.shape[-2:])


@dataclass(frozen=True)
class AM(Method):
    """Augments by mixing amplitude spectra within a client."""

    citation = "Xu et al., CVPR 2021"

    probability: Annotated[float, Field(ge=0, le=1)] = 0.5

    search_space = {"probability": Search.linear(0.1, 1)}

    def augment(self, model: Network, batch: Batch, client: Client) -> Batch:
        batch = super().augment(model, batch, client)
        if not happens(self.probability):
            return batch
        count, device = len(batch.images), batch.images.device
        partners, own_share = torch.randperm(count, device=device), torch.rand(count, device=device)
        mixed = mix_amplitudes(model.normalize(batch.images), partners, own_share)
        return batch._replace(images=model.normalize.undo(mixed))
