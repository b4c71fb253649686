"""The GA paper's augmentation for a whole batch at once, with separate draws for each image.

The distribution is that of torchvision's RandomResizedCrop(scale=(0.7, 1)), RandomHorizontalFlip,
ColorJitter(0.4, 0.4, 0.4, 0.4) and RandomGrayscale(0.1). Draws are made on the CPU, so they are the
same for every device.
"""

import math

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from feddg_bench.data.table import upload

_AREA = (0.7, 1.0)
_RATIO = (3 / 4, 4 / 3)
_TRIES = 10
_JITTER = 0.4
_GREY_PROBABILITY = 0.1
BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)


def augment(images: Tensor, shapes: Tensor, generator: Generator, kind: str) -> Tensor:
    """`shapes` holds each image's original width and height, on which its crop depends."""
    if kind == "none":
        return images
    count = len(images)
    flips = torch.rand(count, generator=generator) < (0.5 if kind == "paper" else 0)
    images = crop(images, draw_boxes(shapes, generator), flips)
    if kind == "crop":
        return images
    amounts = torch.empty(count, 4).uniform_(-_JITTER, _JITTER, generator=generator)
    images = jitter(images, amounts, torch.rand(count, 4, generator=generator).argsort(1))
    greyed = upload(
        (torch.rand(count, generator=generator) < _GREY_PROBABILITY).nonzero().flatten(), images.device
    )
    images[greyed] = _grey(images[greyed]).expand(-1, 3, -1, -1)
    return images


def draw_boxes(shapes: Tensor, generator: Generator) -> Tensor:
    """Left, top, width and height, as shares of the image."""
    count, whole = len(shapes), shapes.float()
    area = whole.prod(1, keepdim=True) * torch.empty(count, _TRIES).uniform_(*_AREA, generator=generator)
    ratio = (
        torch.empty(count, _TRIES)
        .uniform_(math.log(_RATIO[0]), math.log(_RATIO[1]), generator=generator)
        .exp()
    )
    tries = torch.stack([area * ratio, area / ratio], dim=2).sqrt().round()
    fits = ((tries > 0) & (tries <= whole[:, None])).all(2)
    size = tries[torch.arange(count), fits.int().argmax(1)]
    corner = (torch.rand(count, 2, generator=generator) * (whole - size + 1)).floor()

    # If no try fits: the largest central box with an allowed ratio.
    central = torch.minimum(whole, (whole.flip(1) * _RATIO[1]).round())
    fallback = torch.cat([((whole - central) / 2).floor(), central], dim=1)
    return torch.where(fits.any(1, keepdim=True), torch.cat([corner, size], dim=1), fallback) / whole.repeat(
        1, 2
    )


def crop(images: Tensor, boxes: Tensor, flips: Tensor) -> Tensor:
    side = images.shape[-1]
    corner, size = boxes[:, :2, None], boxes[:, 2:, None]
    # Where each output pixel's centre falls, kept between the centres of the box's outer pixels.
    offsets = (size * (torch.arange(side) + 0.5) / side).clamp(min=0.5 / side).minimum(size - 0.5 / side)
    x, y = (2 * (corner + offsets) - 1).unbind(1)
    x, y = upload(torch.stack([torch.where(flips[:, None], x.flip(1), x), y]), images.device)
    grid = torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), dim=3)
    return F.grid_sample(images, grid, align_corners=False)


def jitter(images: Tensor, amounts: Tensor, orders: Tensor) -> Tensor:
    """Apply the four colour changes in place, each image in its own order.

    Brightness, contrast and saturation all blend the image with something grey, so one pass over the
    batch does any of the three. That leaves the hue, which comes before, between or after those passes.
    """
    blends = orders[orders != HUE].view(-1, 3)
    hue_turn = (orders == HUE).int().argmax(1)
    for turn in range(4):
        if len(chosen := (hue_turn == turn).nonzero().flatten()):
            shifts, chosen = upload(amounts[chosen, HUE], images.device), upload(chosen, images.device)
            images[chosen] = _shift_hue(images[chosen], shifts.view(-1, 1, 1, 1))
        if turn < 3:
            change = amounts.gather(1, blends[:, turn, None]).flatten()
            factors = [
                1 + change,
                -change * (blends[:, turn] == SATURATION),
                -change * (blends[:, turn] == CONTRAST),
            ]
            own, of_grey, of_mean = upload(torch.stack(factors), images.device).view(3, -1, 1, 1, 1)
            grey = _grey(images)
            other = torch.addcmul(of_mean * grey.mean((2, 3), keepdim=True), of_grey, grey)
            images.mul_(own).add_(other).clamp_(0, 1)
    return images


def _grey(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    return (0.2989 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def _shift_hue(images: Tensor, turns: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    value = images.amax(1, keepdim=True)
    chroma = value - images.amin(1, keepdim=True)
    sixths = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = torch.where(value == red, green - blue, sixths) / chroma.clamp(min=1e-12) + 6 * turns
    # A channel is full within a sixth of a turn of its own hue, and lowest beyond a third.
    away = (sixths - torch.arange(0, 6, 2, device=images.device).view(3, 1, 1)).div_(6)
    away = away.sub_(away.round()).abs_().mul_(6)
    return torch.addcmul(value, chroma, away.sub_(1).clamp_(0, 1), value=-1)
