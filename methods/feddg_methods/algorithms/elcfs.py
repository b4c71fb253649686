"""ELCFS: episodic learning on images whose low frequencies are moved towards other clients'.

The original segments medical images, and GA's version for classification was not released. This one
is ours: it drops the boundary loss, and only the pass on the plain images updates BatchNorm.
The authors' loader swaps only the zero frequency, wholly, and their demo's window is 0.003 of the side.
Our window is 0.01, and each image moves a uniformly drawn share of the way.
"""

import math
from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from feddg_bench import Batch, Client, Method, Network, Search, Setup, Tensors
from feddg_methods.common.foreach import add_to_gradients
from feddg_methods.common.lookahead import current_gradients, shifted

_GRADIENT_CLIP = 100


def low_frequencies(images: Tensor, half_width: int) -> tuple[Tensor, Tensor]:
    """Return the spectrum's centred window, and the rows of the Fourier matrix that give it."""
    side, device = images.shape[-1], images.device
    frequencies = torch.arange(-half_width, half_width + 1, device=device)
    rows = torch.exp(-2j * math.pi / side * torch.outer(frequencies, torch.arange(side, device=device)))
    return rows @ torch.complex(images @ rows.real.T, images @ rows.imag.T), rows


def interpolate(images: Tensor, amplitudes: Tensor, share: Tensor) -> Tensor:
    """Move the window's amplitude a share of the way to another's. Only the change is transformed back."""
    window, rows = low_frequencies(images, amplitudes.shape[-1] // 2)
    change = share.view(-1, 1, 1, 1) * (amplitudes - window.abs()) * torch.exp(1j * window.angle())
    # MPS can't multiply by a lazy conjugate.
    half = rows.H.resolve_conj() @ change / images.shape[-1] ** 2
    return (images + half.real @ rows.real + half.imag @ rows.imag).clamp(0, 1)


@dataclass(frozen=True)
class ELCFS(Method):
    """Meta-learns across amplitude spectra borrowed from other clients."""

    citation = "Liu et al., CVPR 2021"
    shares = "low-frequency amplitudes of single images, once"

    window: Annotated[float, Field(ge=0, lt=0.5)] = 0.01
    bank_share: Annotated[float, Field(gt=0, le=1)] = 0.125
    inner_lr: NonNegativeFloat = 0.001
    outer_weight: NonNegativeFloat = 1.0

    search_space = {
        "window": Search.log(0.005, 0.1),
        "inner_lr": Search.log(1e-4, 0.01),
        "outer_weight": Search.log(0.25, 2),
    }

    def caveat(self) -> str:
        return "ELCFS is this benchmark's adaptation of a segmentation method."

    def build(self, model: Network, setup: Setup) -> Network:
        if setup.clients < 2:
            raise ValueError("it borrows from other clients, and there is only one")
        return model

    def share(self, model: Network, client: Client) -> Tensors:
        """Publish a bank of the low-frequency amplitudes of a sample of the client's images."""
        chosen = torch.randperm(len(client.data))[: max(1, int(self.bank_share * len(client.data)))]
        half_width = max(1, int(self.window * client.settings.image_size))
        windows = [low_frequencies(batch.images, half_width)[0] for batch in client.data.scan(chosen)]
        return {"bank": torch.cat(windows).abs()}

    def view(self, images: Tensor, client: Client) -> Tensor:
        """Return the images, each moved towards a random amplitude from another client's bank."""
        others = (client.index + torch.randint(1, len(client.shared), (len(images),))) % len(client.shared)
        banks = [client.shared[other]["bank"] for other in others.tolist()]
        amplitudes = torch.stack([bank[int(torch.randint(len(bank), ()))] for bank in banks])
        return interpolate(images, amplitudes, torch.rand(len(images), device=images.device))

    def gradients(self, model: Network, batch: Batch, client: Client) -> None:
        """Add the plain images' gradient and, to first order, the view's after one step along it."""
        super().gradients(model, batch, client)
        if not self.outer_weight:
            return
        inner = current_gradients(model)
        steps = torch._foreach_clamp_min(list(inner.values()), -_GRADIENT_CLIP)
        torch._foreach_clamp_max_(steps, _GRADIENT_CLIP)
        torch._foreach_mul_(steps, -self.inner_lr)
        view = batch._replace(images=self.view(batch.images, client))
        model.zero_grad()  # Otherwise autograd would add the two gradients tensor by tensor.
        with shifted(model, dict(zip(inner, steps, strict=True))):
            (self.outer_weight * self.loss(model, view, client)).backward()
        add_to_gradients(model, inner)
