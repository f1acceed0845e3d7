"""Trains a small network on several processes, each with too few images for its own statistics.

    torchrun --nproc-per-node 2 examples/distributed_training.py

See docs/distributed.md for several machines.
"""

import argparse
import os

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from normkit.torch import SyncBatchNorm


class Network(nn.Module):
    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(1, width, 3, padding=1, bias=False), SyncBatchNorm(width, activation="relu")
        )
        self.conv = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.norm = SyncBatchNorm(width, activation="relu")
        self.head = nn.Linear(width, 2)

    def forward(self, images: Tensor) -> Tensor:
        features = self.stem(images)
        return self.head(self.norm(self.conv(features), residual=features).mean((2, 3)))


def stripes(count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Noisy images, and whether each one's stripes run across or down."""
    labels = torch.randint(2, (count,))
    across = torch.randn(count, 1, 12, 1).expand(-1, -1, -1, 12)
    images = torch.where(labels.view(-1, 1, 1, 1) == 0, across, across.mT)
    return (images + 0.5 * torch.randn(images.shape)).to(device), labels.to(device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cuda", action="store_true", help="one GPU a process, over NCCL")
    cuda = parser.parse_args().cuda
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if cuda else "cpu")
    if cuda:
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if cuda else "gloo")
    rank = distributed.get_rank()
    torch.manual_seed(rank)

    network = Network().to(device)
    model = DistributedDataParallel(network)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(80):
        images, labels = stripes(2 + rank % 3, device)  # The batches need not be equal.
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    if rank == 0:
        images, labels = stripes(500, device)
        with torch.no_grad():
            accuracy = (network.eval()(images).argmax(1) == labels).float().mean()
        print(f"Accuracy after training on {distributed.get_world_size()} ranks: {accuracy:.3f}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
