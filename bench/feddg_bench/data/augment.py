"""The GA paper's augmentation for a whole batch at once, with separate draws for each image.

The distribution is that of torchvision's RandomResizedCrop(scale=(0.7, 1)), RandomHorizontalFlip,
ColorJitter(0.4, 0.4, 0.4, 0.4) and RandomGrayscale(0.1). Draws are made on the CPU, so they are the
same for every device, and reach the device in one upload.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from feddg_bench.data.table import ImageTable, upload
from feddg_bench.system import streams

_AREA = (0.7, 1.0)
_RATIO = (3 / 4, 4 / 3)
_TRIES = 10
_JITTER = 0.4
_GREY_PROBABILITY = 0.1
BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)


def augment(images: Tensor, shapes: Tensor, generator: Generator, kind: str) -> Tensor:
    """Crop, flip and recolour a batch. A crop depends on its image's original size, given in `shapes`."""
    if kind == "none":
        return images
    count = len(images)
    flips = torch.rand(count, generator=generator) < (0.5 if kind == "paper" else 0)
    points = sampling_points(draw_boxes(shapes, generator), flips, images.shape[-1])
    if kind == "crop":
        return crop(images, upload(points, images.device))
    amounts = torch.empty(count, 4).uniform_(-_JITTER, _JITTER, generator=generator)
    orders = torch.rand(count, 4, generator=generator).argsort(1)
    greyed = torch.rand(count, generator=generator) < _GREY_PROBABILITY
    if images.is_cpu:
        return recolour_in_subsets(crop(images, points), amounts, orders, greyed)
    steps = whole_batch_steps(amounts, orders, greyed)
    packed = upload(torch.cat([points.flatten(), steps.flatten()]), images.device)
    points, steps = packed[: points.numel()].view_as(points), packed[points.numel() :].view_as(steps)
    return recolour_whole_batch(crop(images, points), steps)


def fixed_views(
    table: ImageTable, images: Tensor, indices: Tensor, views: Sequence[int], kind: str
) -> Tensor:
    """Augment each image with the draws that belong to it and to its view's number, in any run or batch."""
    checksums, shapes = table.columns["checksum"][indices.numpy()].tolist(), table.shapes[indices]
    return torch.cat([
        augment(image[None], shape[None], streams.generator("view", view, checksum), kind)
        for image, shape, view, checksum in zip(images, shapes, views, checksums, strict=True)
    ])  # fmt: skip


def draw_boxes(shapes: Tensor, generator: Generator) -> Tensor:
    """Draw each image's crop: its left, top, width and height, as shares of the image."""
    count, whole = len(shapes), shapes.float()
    area = whole.prod(1, keepdim=True) * torch.empty(count, _TRIES).uniform_(*_AREA, generator=generator)
    ratio = torch.empty(count, _TRIES).uniform_(*map(math.log, _RATIO), generator=generator).exp()
    tries = torch.stack([area * ratio, area / ratio], dim=2).sqrt().round()
    fits = ((tries > 0) & (tries <= whole[:, None])).all(2)
    size = tries[torch.arange(count), fits.int().argmax(1)]
    corner = (torch.rand(count, 2, generator=generator) * (whole - size + 1)).floor()

    # If no try fits: the largest central box with an allowed ratio.
    central = torch.minimum(whole, (whole.flip(1) * _RATIO[1]).round())
    fallback = torch.cat([((whole - central) / 2).floor(), central], dim=1)
    boxes = torch.where(fits.any(1, keepdim=True), torch.cat([corner, size], dim=1), fallback)
    return boxes / whole.repeat(1, 2)


def sampling_points(boxes: Tensor, flips: Tensor, side: int) -> Tensor:
    """Return the x and y at which each output column and row reads its image: 2 × B × side, in [-1, 1]."""
    corner, size = boxes[:, :2, None], boxes[:, 2:, None]
    # Where each output pixel's centre falls, kept between the centres of the box's outer pixels.
    offsets = (size * (torch.arange(side) + 0.5) / side).clamp(min=0.5 / side).minimum(size - 0.5 / side)
    x, y = (2 * (corner + offsets) - 1).unbind(1)
    return torch.stack([torch.where(flips[:, None], x.flip(1), x), y])


def crop(images: Tensor, points: Tensor) -> Tensor:
    """Resample each image at its `sampling_points`."""
    x, y = points
    grid = torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), dim=3)
    return F.grid_sample(images, grid, align_corners=False)


def recolour_in_subsets(images: Tensor, amounts: Tensor, orders: Tensor, greyed: Tensor) -> Tensor:
    """Apply the four colour changes in place, each image in its own order, with the least arithmetic.

    Brightness, contrast and saturation all blend the image with something grey, so one pass over the
    batch does any of the three. That leaves the hue, which comes before, between or after those passes.
    """
    factors, hue_turn = _blend_factors(amounts, orders), _hue_turn(orders)
    for turn in range(4):
        if len(chosen := (hue_turn == turn).nonzero().flatten()):
            images[chosen] = _shift_hue(images[chosen], amounts[chosen, HUE].view(-1, 1, 1, 1))
        if turn < 3:
            _blend(images, factors[turn])
    images[greyed] = _grey(images[greyed]).expand(-1, 3, -1, -1)
    return images


def whole_batch_steps(amounts: Tensor, orders: Tensor, greyed: Tensor) -> Tensor:
    """Lay the same changes out as 8 × 3 × B factors: three blends, the hue, three blends, and greying.

    Each image's own blends stand before or after its hue, and the other three leave it as it is.
    """
    factors, unchanged = _blend_factors(amounts, orders), torch.tensor([[1.0], [0.0], [0.0]])
    early = (torch.arange(3)[:, None] < _hue_turn(orders))[:, None]
    hue = amounts[:, HUE].expand(1, 3, -1)
    greying = torch.where(greyed, torch.tensor([[0.0], [1.0], [0.0]]), unchanged)[None]
    return torch.cat([factors.where(early, unchanged), hue, factors.where(~early, unchanged), greying])


def recolour_whole_batch(images: Tensor, steps: Tensor) -> Tensor:
    """Apply `whole_batch_steps`. No shape depends on a draw, so a GPU's queue never has to drain."""
    for factors in steps[:3]:
        _blend(images, factors)
    images = _shift_hue(images, steps[3, 0].view(-1, 1, 1, 1))
    for factors in steps[4:]:
        _blend(images, factors)
    return images


def _hue_turn(orders: Tensor) -> Tensor:
    """Return how many blends come before each image's change of hue."""
    return (orders == HUE).int().argmax(1)


def _blend_factors(amounts: Tensor, orders: Tensor) -> Tensor:
    """Return each of the three blends' shares of the image, its grey and its mean grey: 3 × 3 × B."""
    kinds = orders[orders != HUE].view(-1, 3)
    change = amounts.gather(1, kinds)
    shares = [1 + change, -change * (kinds == SATURATION), -change * (kinds == CONTRAST)]
    return torch.stack(shares).permute(2, 0, 1).contiguous()


def _blend(images: Tensor, factors: Tensor) -> None:
    own, of_grey, of_mean = factors.view(3, -1, 1, 1, 1)
    grey = _grey(images)
    other = torch.addcmul(of_mean * grey.mean((2, 3), keepdim=True), of_grey, grey)
    images.mul_(own).add_(other).clamp_(0, 1)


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
