"""A padded batch's mask, given to the norms of an existing model."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import normkit.torch as nt
from test_convert import AddsReLU


@pytest.mark.parametrize("change", [lambda model: model, nt.convert])
def test_padded_audio_gives_what_it_gives_alone(change):
    from transformers import Wav2Vec2Config, Wav2Vec2Model

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    model = change(Wav2Vec2Model(Wav2Vec2Config(conv_dim=[16] * 7, num_attention_heads=2, **sizes)))
    audio = torch.randn(1, 2000) + 1
    padded, valid = F.pad(audio, (0, 2000)), torch.arange(4000)[None] < 2000
    expected = model.eval()(audio)[0]

    def frames(norm, x):
        return valid[:, None, 9::5]

    def error():
        return (model(padded, valid.long())[0][:, : expected.size(1)] - expected).abs().max()

    with nt.masked(model, frames):
        assert error() < 1e-5
    assert error() > 0.1


def test_batch_statistics_leave_out_the_padding():
    model, plain = nt.convert(nn.Sequential(nn.BatchNorm1d(3), nn.ReLU())), nn.BatchNorm1d(3)
    x = torch.randn(2, 3, 5)
    with nt.masked(model, torch.arange(7) < 5):
        y = model(F.pad(x, (0, 2), value=torch.nan))
    assert_close(y, F.pad(plain(x).relu(), (0, 2)))
    assert_close(model[0].state_dict(), plain.state_dict())
    assert vars(model[0]).keys() == vars(plain).keys()


def test_a_norm_that_cannot_take_a_mask_is_refused():
    model = nn.Sequential(nn.BatchNorm2d(4), AddsReLU(4))
    with pytest.raises(ValueError, match="take a mask at '1'"), nt.masked(model, torch.ones(1) > 0):
        pass
    assert "forward" not in vars(model[0])


@pytest.mark.parametrize("norm", [nn.BatchNorm1d(4), nn.GroupNorm(2, 4), nn.InstanceNorm1d(4)])
def test_a_masked_norm_keeps_its_keyword_and_its_layout(norm):
    x = torch.randn(3, 5, 4).transpose(1, 2)
    expected = norm(input=x)
    with nt.masked(norm, torch.ones(5) > 0):
        assert_close(norm(input=x), expected, check_stride=True)


def test_a_copy_made_within_is_masked_as_long_and_has_its_own_state():
    norm, x = nn.BatchNorm1d(4), torch.randn(3, 4, 5)
    with nt.masked(norm, torch.arange(5) < 3):
        twin = copy.deepcopy(norm)
        assert not twin(x)[..., 3:].any()
    assert twin(x).all()
    assert (norm.num_batches_tracked, twin.num_batches_tracked) == (0, 2)


def test_a_folded_model_is_masked_too():
    model = nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.Conv1d(4, 4, 3)).eval()
    folded, x, valid = nt.fold(copy.deepcopy(model)), torch.randn(2, 4, 8), torch.arange(8) < 5
    with nt.masked(model, valid), nt.masked(folded, valid):
        assert_close(folded(x), model(x))
        assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), model(x))


def test_a_block_that_calls_a_norms_function_is_refused():
    class Block(nn.Module):
        def forward(self, x):
            return F.instance_norm(x)

    with pytest.raises(ValueError, match="take a mask"), nt.masked(Block(), torch.ones(1) > 0):
        pass


def test_each_thread_has_its_own_mask():
    model, x = nt.convert(nn.Sequential(nn.GroupNorm(2, 4), nn.ReLU())), torch.randn(3, 4, 5)

    def within(length):
        with nt.masked(model, torch.arange(5) < length):
            return model(x)

    plain, short, long = model(x), within(2), within(4)
    with ThreadPoolExecutor(1) as other, nt.masked(model, torch.arange(5) < 2):
        assert_close(other.submit(model, x).result(), plain)
        assert_close(other.submit(within, 4).result(), long)
        twin = other.submit(copy.deepcopy, model).result()
        assert_close((model(x), twin(x)), (short, plain))
        with pytest.raises(ValueError, match="no mask yet"):
            within(4)
    assert not any("forward" in vars(module) for module in (*model, *twin))


def test_a_compiled_model_keeps_the_mask_after_another_thread_calls_it():
    model, x = nn.Sequential(nn.GroupNorm(2, 4), nn.ReLU()), torch.randn(3, 4, 5)
    plain, compiled = model(x), torch.compile(model, backend="eager")
    with ThreadPoolExecutor(1) as other, nt.masked(model, torch.arange(5) < 2):
        assert_close(compiled(x), model(x))
        assert_close(other.submit(compiled, x).result(), plain)
        assert_close(compiled(x), model(x))


def test_a_forward_that_was_set_within_stays():
    norm, x = nn.GroupNorm(2, 4), torch.randn(3, 4, 5)
    expected = 2 * norm(x)
    with nt.masked(norm, torch.arange(5) < 2):
        inner = norm.forward
        norm.forward = lambda x: 2 * inner(x)
    assert_close(norm(x), expected)
