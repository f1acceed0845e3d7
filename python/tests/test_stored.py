"""What users stored with an earlier release."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import normkit.torch as nt
from stored import MODELS, dense, folded, outputs


@pytest.fixture(scope="module")
def fixtures():
    return torch.load(Path(__file__).parent / "data/format1.pt", weights_only=False)


@pytest.mark.parametrize("name", MODELS)
def test_a_pickle_opens_and_can_be_stored_again(name, fixtures):
    stored = fixtures[name]
    for model in (copy.deepcopy(stored["model"]), pickle.loads(pickle.dumps(stored["model"]))):
        model.load_state_dict(stored["state"])
        assert_close(outputs(model, stored["x"], MODELS[name][1]), stored["outputs"])


@pytest.mark.parametrize("name", MODELS)
def test_a_state_dict_loads(name, fixtures):
    (build, change, _), stored = MODELS[name], fixtures[name]
    model = change(build().double())
    model.load_state_dict(stored["state"])
    assert_close(outputs(model, stored["x"], change), stored["outputs"])


@pytest.mark.parametrize("name", ["converted", "synchronised"])
def test_a_converted_pickle_opens_converted_and_reverts(name, fixtures):
    model = copy.deepcopy(fixtures[name]["model"])
    assert nt.report(model)[0].status == "fused"
    nt.revert(model)
    assert (type(model), type(model[0])) == (nn.Sequential, nn.BatchNorm2d)
    assert b"normkit" not in pickle.dumps(model)


def test_a_folded_state_dict_that_could_mean_two_models_is_refused(fixtures):
    state = copy.deepcopy(fixtures["folded rows"]["state"])
    state["1.scale"][0] = 1e-5
    with pytest.raises(RuntimeError, match=r"does not show whether 1\.scale"):
        folded(dense().double()).load_state_dict(state)
