"""What `convert` keeps of a model, and `revert`."""

import copy
import inspect
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close

import normkit.torch as nt
from comparing import Parts, assert_same, converted_pair, image, operators, randomized, statuses


class Block(Parts):
    def forward(self, x, scale: float = 1.0):
        """Documented."""
        out = self.bn(self.conv(x))
        out += x
        return self.act(out) * scale


class Derived(Block):
    def forward(self, x):
        return self.act(self.other_bn(super().forward(x)))


class AddsReLU(nn.BatchNorm2d):
    def forward(self, x):
        return F.relu(super().forward(x))


class Renamed(nn.GroupNorm):
    def __init__(self):
        super().__init__(2, 4)


class Doubled(nn.Module):
    def forward(self, weight):
        return weight * 2


def stack():
    return nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), Block())


def is_fused(model):
    with operators() as counts:
        model(image())
    return not {"relu", "batch_norm"}.intersection(counts)


@pytest.mark.parametrize(
    ("norm", "shape"),
    [
        (nn.BatchNorm1d(4, momentum=None), (6, 4)),
        (nn.BatchNorm1d(4, affine=False), (3, 4, 5)),
        (nn.BatchNorm2d(4, track_running_stats=False), (3, 4, 5, 5)),
        (nn.BatchNorm3d(4), (2, 4, 3, 3, 3)),
        (nn.InstanceNorm1d(4), (4, 5)),
        (nn.InstanceNorm2d(4, affine=True, track_running_stats=True), (3, 4, 5, 5)),
        (nn.InstanceNorm3d(4), (2, 4, 3, 3, 3)),
        (nn.GroupNorm(2, 4), (3, 4, 5, 5)),
        (nn.LayerNorm(5), (3, 4, 5)),
        (nn.RMSNorm(5), (3, 4, 5)),
    ],
    ids=str,
)
def test_each_norm_keeps_its_values_and_its_layout(norm, shape, engine_only):
    converted, original = converted_pair(nn.Sequential(norm, nn.SiLU()))
    assert type(converted[0]) is type(norm)
    x = image(*shape)
    last = x.movedim(1, -1).contiguous().movedim(-1, 1)
    for layout in (x, last, last.repeat_interleave(2, 0)[::2], x.mT.contiguous().mT):
        assert_close(converted(layout), original(layout), check_stride=True)
    assert_same(converted, original, x)


def test_keeps_the_class_the_parameters_and_the_state_dict():
    model = randomized(stack())
    model[1].weight.requires_grad_(False)
    model[3].bn.eval()
    parameters, keys = list(model.parameters()), list(model.state_dict())
    optimizer = torch.optim.SGD(parameters, 0.1)
    assert nt.convert(model) is model
    assert (type(model), type(model[3])) == (nn.Sequential, Block)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert list(model.state_dict()) == keys
    assert not model[1].weight.requires_grad
    assert not model[3].bn.training
    before = model[1].bias.clone()
    model(image()).sum().backward()
    optimizer.step()
    assert not torch.equal(model[1].bias, before)


def test_a_derived_class_still_reaches_its_base():
    assert_same(*converted_pair(Derived()), image())


def test_keeps_signatures():
    converted, original = converted_pair(Block())
    assert inspect.signature(converted.forward) == inspect.signature(original.forward)
    assert converted.forward.__doc__ == "Documented."
    assert_same(converted, original, image(), scale=3.0)


@pytest.mark.parametrize("early", [True, False])
@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook"])
@pytest.mark.parametrize("name", ["0.1", "0.2", "0", "1.bn", "1.act"])
def test_hooks_see_what_they_saw(name, kind, early):
    def observed(model):
        seen = []
        register = getattr(model.get_submodule(name), f"register_{kind}")
        register(lambda _, *values: seen.append(copy.deepcopy([v[0].data for v in values])))
        return seen

    original = randomized(nn.Sequential(stack()[:3], Block(nn.ReLU())))
    if name == "1.bn" and kind == "full_backward_hook":
        name = "1.conv"  # PyTorch refuses such a hook before an add in place.
    converted = copy.deepcopy(original)
    found = observed(converted) if early else None
    nt.convert(converted)
    found, expected = found if early else observed(converted), observed(original)
    assert_same(converted, original, image())
    assert expected
    assert_close(found, expected)


def test_global_hooks_see_every_layer():
    converted, original = converted_pair(stack())
    seen, x = [], image()
    with nn.modules.module.register_module_forward_hook(lambda _, __, y: seen.append(y.clone())):
        converted(x), original(x)
    assert_close(seen[: len(seen) // 2], seen[len(seen) // 2 :])
    assert is_fused(converted)


def test_parts_compute_what_they_did():
    converted, original = converted_pair(stack())
    for part in (lambda m: m[:2], lambda m: m[1], lambda m: m[2:], lambda m: m[3].bn):
        assert_same(part(converted), part(original), image())


def test_later_edits_take_effect(monkeypatch):
    pair = converted_pair(stack())
    for model in pair:
        model[2], model[3].act = nn.Softplus(), nn.Tanh()
        model.insert(2, nn.Dropout())
        model[4].conv = nn.Identity()
    assert_same(*pair, image())
    for model in pair:
        model[4].bn.forward = torch.cos
    assert_same(*pair, image())
    monkeypatch.setattr(Block, "forward", lambda self, x: self.conv(x))
    assert_same(*pair, image())


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded]
)
def test_a_copy_is_fused_and_independent(duplicate):
    converted, original = converted_pair(stack())
    twin = duplicate(converted)
    for parameter in converted.parameters():
        nn.init.zeros_(parameter)
    assert_same(twin, original, image())
    assert is_fused(twin)


@pytest.mark.parametrize("duplicate", [copy.copy, lambda m: m._replicate_for_data_parallel()])
def test_a_shallow_copy_runs_on_its_own_attributes(duplicate):
    twins = list(map(duplicate, converted_pair(Block())))
    for twin in twins:
        twin._modules = {**twin._modules, "act": nn.Tanh()}
    x = image()
    assert_close(twins[0](x), twins[1](x))


def test_a_copy_may_begin_at_a_child():
    model = nt.convert(randomized(Block()))
    model.bn.owners = [model]
    x = image()
    assert_close(copy.deepcopy(model.bn).owners[0](x), model(x))


def test_casts_and_autocast():
    converted, original = (model.float() for model in converted_pair(stack()))
    x = image().float()
    assert_close(converted(x), original(x))
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(converted(x), original(x), rtol=0.05, atol=0.1)
    assert converted.to("meta")(x.to("meta")).shape == x.shape


def test_subclasses_parametrizations_and_shared_layers():
    shared, parametrized = nn.BatchNorm2d(4), nn.BatchNorm2d(4)
    parametrize.register_parametrization(parametrized, "weight", Doubled())
    layers = AddsReLU(4), nn.Tanh(), Renamed(), nn.ReLU(), parametrized, shared, nn.ReLU(), shared
    converted, original = converted_pair(nn.Sequential(*layers))
    assert_same(converted, original, image())
    assert statuses(converted) == {"0": "fused", "2": "fused", "4": "skipped", "5": "replaced"}
    assert (type(converted[0]), type(converted[2])) == (AddsReLU, Renamed)


def test_a_method_without_source_still_gets_the_parts_that_can():
    namespace = {"Parts": Parts}
    source = "class Typed(Parts):\n def forward(s, x): return s.inner(s.act(s.bn(x)))"
    exec(source, namespace)
    model = namespace["Typed"]()
    model.inner = Block()
    converted, original = converted_pair(model)
    assert_same(converted, original, image())
    entries = {entry.name: entry for entry in nt.report(converted)}
    assert entries["bn"][1:] == ("skipped", "Typed.forward has no source")
    assert entries["inner.bn"].status == "fused"


def test_source_that_has_changed_on_disk_is_not_used(tmp_path):
    path, namespace = tmp_path / "edited.py", {"Parts": Parts}
    source = "class Edited(Parts):\n def forward(s, x): return s.act(s.bn(x)) * 2\n"
    exec(compile(source, str(path), "exec"), namespace)
    path.write_text(source.replace("* 2", "* 3"))
    assert_same(*converted_pair(namespace["Edited"]()), image())


def test_converting_twice_is_harmless_and_revert_undoes_it():
    converted, original = converted_pair(stack())
    assert_same(nt.convert(converted), original, image())
    assert is_fused(converted)
    assert nt.revert(converted) is converted
    for found, expected in zip(converted.modules(), original.modules(), strict=True):
        assert (type(found), vars(found).keys()) == (type(expected), vars(expected).keys())
    assert_same(converted, original, image())


def test_our_own_layers_are_left_alone():
    converted, original = converted_pair(
        nn.Sequential(nt.GroupNorm(2, 4, activation="silu"), nn.Tanh())
    )
    assert_same(converted, original, image())
    assert_same(nt.revert(converted), original, image())


@pytest.mark.parametrize("function", [nt.convert, nt.revert, nt.report, nt.fold])
def test_only_modules_are_taken(function):
    with pytest.raises(TypeError, match=r"model: expected a torch\.nn\.Module, found dict"):
        function({})
