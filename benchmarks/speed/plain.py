"""FedAvg as research code writes it: ImageFolder, PIL transforms, loader workers, fp32, a model a client."""

import copy
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset
from torchvision import models, transforms
from torchvision.datasets import ImageFolder

NORMALIZED = [transforms.ToTensor(), transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
EVALUATION = transforms.Compose([transforms.Resize((224, 224)), *NORMALIZED])
TRAINING = transforms.Compose(
    [
        transforms.RandomResizedCrop(224, scale=(0.7, 1.0)),
        transforms.RandomHorizontalFlip(),
        transforms.ColorJitter(0.4, 0.4, 0.4, 0.4),
        transforms.RandomGrayscale(0.1),
        *NORMALIZED,
    ]
)


def new_model() -> nn.Module:
    return models.resnet18(num_classes=7)


def new_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9, weight_decay=5e-4)


def train_epoch(model: nn.Module, optimizer: torch.optim.Optimizer, domain: Path, workers: int = 4) -> int:
    images = ImageFolder(domain / "train", TRAINING)
    model.train()
    for inputs, labels in DataLoader(images, 16, shuffle=True, drop_last=True, num_workers=workers):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    return len(images)


@torch.no_grad()
def accuracy(model: nn.Module, domain: Path, splits: tuple[str, ...] = ("val",), workers: int = 4) -> float:
    images: Dataset = ConcatDataset([ImageFolder(domain / split, EVALUATION) for split in splits])
    model.eval()
    right = [
        model(inputs).argmax(1) == labels for inputs, labels in DataLoader(images, 16, num_workers=workers)
    ]
    return torch.cat(right).float().mean().item()


def run(data: Path, target: str, rounds: int) -> None:
    sources = [domain for domain in sorted(data.iterdir()) if domain.name != target]
    server = new_model()
    clients = [copy.deepcopy(server) for _ in sources]
    optimizers = [new_optimizer(client) for client in clients]
    for _ in range(rounds):
        sizes = []
        for client, optimizer, domain in zip(clients, optimizers, sources, strict=True):
            client.load_state_dict(server.state_dict())
            sizes.append(train_epoch(client, optimizer, domain))
            accuracy(client, domain)
        shares = [
            (size / sum(sizes), client.state_dict()) for size, client in zip(sizes, clients, strict=True)
        ]
        server.load_state_dict(
            {key: sum(a * state[key] for a, state in shares) for key in server.state_dict()}
        )
        for domain in sources:
            accuracy(server, domain)
    accuracy(server, data / target, ("train", "val"))


if __name__ == "__main__":
    for name in sys.argv[3:]:
        run(Path(sys.argv[1]), name, int(sys.argv[2]))
