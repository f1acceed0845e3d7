"""Sequences of different lengths give the same results padded, packed, or one at a time."""

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from normkit.torch import GroupNorm

torch.manual_seed(0)
lengths = torch.tensor([50, 7, 31])
sequences = [torch.randn(length, 16) + 3 for length in lengths]
norm, pytorch_norm = GroupNorm(4, 16), nn.GroupNorm(4, 16)
alone = torch.cat([pytorch_norm(sequence.T[None])[0].T for sequence in sequences])

# Padded to [batch, channels, time]. What the padding holds does not matter.
padded = pad_sequence(sequences, batch_first=True, padding_value=torch.nan).transpose(1, 2)
valid = torch.arange(lengths.max()) < lengths[:, None]
masked = norm(padded, mask=valid[:, None]).transpose(1, 2)[valid]

# Packed as [total rows, channels].
packed = norm(torch.cat(sequences), offsets=nn.functional.pad(lengths.cumsum(0), (1, 0)))

unmasked = pytorch_norm(padded.nan_to_num(0)).transpose(1, 2)[valid]
for name, result in [("a mask", masked), ("offsets", packed), ("zeros and no mask", unmasked)]:
    print(f"Largest difference with {name}: {(result - alone).abs().max():.1e}")
