"""FedAvg with the paper's own input: torchvision's transforms on each original file."""

from dataclasses import dataclass
from functools import cache

import torch
from PIL import Image
from torchvision import transforms

from feddg_bench import Batch, Client, Method, Network
from feddg_bench.data.cache import cache_folder
from feddg_bench.data.dataset import prepare
from feddg_bench.data.sources import list_images


@cache
def pacs_files(side: int) -> list[str]:
    folder = cache_folder(None)
    return [item.path for item in prepare(list_images("pacs", None, folder), side, folder).items]


@dataclass(frozen=True)
class Torchvision(Method):
    def augment(self, model: Network, batch: Batch, client: Client) -> Batch:
        transform = transforms.Compose(
            [
                transforms.RandomResizedCrop(client.settings.image_size, scale=(0.7, 1.0)),
                transforms.RandomHorizontalFlip(),
                transforms.ColorJitter(0.4, 0.4, 0.4, 0.4),
                transforms.RandomGrayscale(0.1),
                transforms.ToTensor(),
            ]
        )
        # Hooks are given no files, so this reaches into the engine.
        paths = [pacs_files(client.settings.image_size)[index] for index in client.data._indices[batch.ids]]
        images = torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])
        return batch._replace(images=images.to(batch.images.device))
