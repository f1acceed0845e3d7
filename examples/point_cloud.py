"""A point-cloud block on a matrix of active sites, whose row count changes at every step.

It learns which voxels of a cloud lie inside a sphere.
"""

import torch
from torch import Tensor, nn

from normkit.torch import SparseBatchNorm


class Block(nn.Module):
    """Two 1x1 sparse convolutions around a shortcut, each after a BatchNorm with leaky ReLU."""

    def __init__(self, planes: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            SparseBatchNorm(planes, momentum=0.9, leakiness=0.333),
            nn.Linear(planes, planes, bias=False),
            SparseBatchNorm(planes, momentum=0.9, leakiness=0.333),
            nn.Linear(planes, planes, bias=False),
        )

    def forward(self, features: Tensor) -> Tensor:
        return features + self.layers(features)


def cloud(sites: int) -> tuple[Tensor, Tensor]:
    coordinates = torch.randint(-32, 32, (sites, 3)) / 32
    return coordinates, (coordinates.norm(dim=1) < 1).long()


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(3, 24), Block(24), nn.Linear(24, 2))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
# A crop may leave one site, or none. Neither needs special care.
for sites in [0, 1, *torch.randint(500, 3000, (150,)).tolist()]:
    features, inside = cloud(sites)
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(features), inside, reduction="sum").backward()
    optimizer.step()

features, inside = cloud(10_000)
accuracy = (model.eval()(features).argmax(1) == inside).float().mean()
print(f"Accuracy on a new cloud: {accuracy:.3f}")
