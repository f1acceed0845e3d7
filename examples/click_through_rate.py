"""A click-through-rate model that learns from raw features, whose scales differ by 10^4.

Each feature slot holds a show count and three values, and is absent from 30% of the rows. DataNorm
learns each column's mean and scale from the rows that have the slot, and outputs 0 for the others.
"""

import torch
from torch import Tensor, nn

from normkit.torch import DataNorm

SLOTS, SLOT_DIM = 8, 4
COLUMNS = SLOTS * SLOT_DIM

torch.manual_seed(0)
SPREAD = 10 ** torch.empty(SLOTS, SLOT_DIM).uniform_(-1, 3)
EFFECT = 0.6 * torch.randn(COLUMNS)


def impressions(rows: int) -> tuple[Tensor, Tensor]:
    """Made-up features, and whether each row was clicked."""
    present = torch.rand(rows, SLOTS, 1) < 0.7
    signal = torch.randn(rows, SLOTS, SLOT_DIM)
    features = (signal + 6) * SPREAD * present
    clicks = torch.bernoulli(torch.sigmoid((signal * present).flatten(1) @ EFFECT - 1))
    return features.flatten(1), clicks.unsqueeze(1)


def held_out_loss(first_layer: nn.Module) -> float:
    model = nn.Sequential(first_layer, nn.Linear(COLUMNS, 32), nn.ReLU(), nn.Linear(32, 1))
    optimizer, loss = torch.optim.Adam(model.parameters(), lr=3e-3), nn.BCEWithLogitsLoss()
    for _ in range(600):
        features, clicks = impressions(256)
        optimizer.zero_grad()
        loss(model(features), clicks).backward()
        optimizer.step()
    features, clicks = impressions(10_000)
    return loss(model.eval()(features), clicks).item()


# With slots a batch counts as one, so a short run needs a decay that soon forgets the start of 1e4.
normalised = held_out_loss(DataNorm(COLUMNS, slot_dim=SLOT_DIM, decay=0.9))
raw = held_out_loss(nn.Identity())
print(f"Log loss with DataNorm: {normalised:.3f}")
print(f"Log loss without it: {raw:.3f}")
