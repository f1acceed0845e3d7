"""A batch cut into shards, and what PyTorch's BatchNorm makes of all of it in float64."""

import copy

import torch
from torch import distributed, nn
from torch.testing import assert_close

import normkit.torch as nt


def shard_sizes(count):
    """Equal, unequal, one row each, an empty first rank, and all on one rank."""
    every = [[3, 3, 3, 3], [7, 2, 1, 4], [1, 1, 1, 1], [0, 4, 0, 5], [6, 0, 0, 0]]
    return [sizes[:count] for sizes in every]


def step(layer, x, dy, residual=None, mask=None, through=lambda f, x, **rest: f(x, **rest)):
    """The output as `y`, and each gradient under the name of its tensor."""
    layer.zero_grad()
    inputs = {"x": x, "residual": residual}
    inputs = {name: t.detach().requires_grad_() for name, t in inputs.items() if t is not None}
    y = through(layer, inputs["x"], residual=inputs.get("residual"), mask=mask)
    y.backward(dy)
    inputs.update(layer.named_parameters())
    return {"y": y.detach(), **{name: tensor.grad for name, tensor in inputs.items()}}


def assert_state(layer, other):
    assert_close(layer.state_dict(), other.state_dict(), rtol=1e-10, atol=1e-10)


def assert_same_on_all_ranks(layer):
    for buffer in layer.buffers():
        first = buffer.clone()
        distributed.broadcast(first, 0)
        assert torch.equal(buffer, first)


class Batch:
    """Every rank draws the same one."""

    def __init__(
        self,
        sizes,
        shape,
        residual=False,
        mask=False,
        channels_last=False,
        dtype=torch.float64,
        mean=0,
    ):
        def draw(mean=0):
            values = (torch.randn(sum(sizes), *shape, dtype=torch.float64) + mean).to(dtype)
            return values.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else values

        self.sizes, self.mean, self.channels, self.dtype = sizes, mean, shape[0], dtype
        self.tensors = {"x": draw(mean), "dy": draw()}
        if residual:
            self.tensors["residual"] = draw()
        if mask:
            live = self.tensors["mask"] = torch.rand(sum(sizes), 1, *shape[1:]) < 0.7
            live[:2] = True
            self.tensors["x"].masked_fill_(~live, torch.nan)

    def layer(self, **settings):
        dtype = torch.promote_types(self.dtype, torch.float32)
        layer = nt.SyncBatchNorm(self.channels, dtype=dtype, **settings)
        for parameter in layer.parameters():
            nn.init.uniform_(parameter, 0.5, 1.5)
        return layer

    def rows(self, tensor, rank):
        return tensor.split(self.sizes)[rank]

    def shard(self, rank):
        return {name: self.rows(tensor, rank) for name, tensor in self.tensors.items()}

    def whole(self, layer):
        """The results of the layer's next step, and its state after it."""
        twin = copy.deepcopy(layer).double()
        wide = {k: t if k == "mask" else t.double() for k, t in self.tensors.items()}
        # Taking off the mean is exact, and keeps PyTorch accurate.
        wide["x"] = wide["x"] - self.mean
        if twin.track_running_stats:
            twin.running_mean -= self.mean
        results = step(twin, **wide, through=_through_pytorch)
        if twin.track_running_stats:
            twin.running_mean += self.mean
        return results, twin.state_dict()

    def assert_matches(self, rank, layer, found, expected, tolerance=1e-9):
        def close(found, expected, scale=1):
            bounds = {"rtol": tolerance, "atol": tolerance * scale}
            assert_close(found, expected, check_dtype=False, check_device=False, **bounds)

        results, state = expected
        assert found.keys() == results.keys()
        for name, values in found.items():
            if name in ("y", "x", "residual"):
                close(values, self.rows(results[name], rank))
                continue
            if len(self.sizes) > 1:
                distributed.all_reduce(values, group=layer.process_group)
            close(values, results[name], (self.tensors["x"].numel() / self.channels) ** 0.5)
        close(layer.state_dict(), state)


def _through_pytorch(layer, x, residual, mask):
    last = x.movedim(1, -1)
    live = torch.ones_like(last[..., 0], dtype=torch.bool) if mask is None else mask[:, 0]
    z = last[live]
    if len(z):
        z = nn.modules.batchnorm._BatchNorm.forward(layer, z)
    else:
        z = z * layer.weight + layer.bias
    if residual is not None:
        z = z + residual.movedim(1, -1)[live]
    activation = layer.activation or nn.Identity()
    z = (getattr(nn.functional, activation) if isinstance(activation, str) else activation)(z)
    return torch.zeros_like(last).index_put((live,), z).movedim(-1, 1)
