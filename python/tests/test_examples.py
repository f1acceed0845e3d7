"""Every example runs, and shows what it claims."""

import re
import runpy
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL_RESNET = ["--batch=2", "--size=64", "--turns=1"]


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    # On a busy machine, PyTorch's threads make these many small calls 50 times slower.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield run
    torch.set_num_threads(threads)


def figures(output):
    return [float(figure) for figure in re.findall(r": (\S+)$", output, re.MULTILINE)]


def test_click_through_rate_model_learns_better_with_data_norm(run):
    normalised, raw = figures(run("click_through_rate.py"))
    assert normalised < 0.45
    assert raw > normalised + 0.1


def test_point_cloud_block_learns(run):
    (accuracy,) = figures(run("point_cloud.py"))
    assert accuracy > 0.9


def test_padded_and_packed_batches_equal_the_unpadded(run):
    masked, packed, unmasked = figures(run("padded_batch.py"))
    assert masked < 1e-5
    assert packed < 1e-5
    assert unmasked > 1


@pytest.mark.usefixtures("pretrained_model")
@pytest.mark.parametrize("layout", [[], ["--channels-last"]], ids=["first", "last"])
def test_resnet50_agrees_with_f64(run, layout):
    assert "All 53 layers agree with f64" in run("resnet50.py", *SMALL_RESNET, *layout)


@pytest.mark.usefixtures("pretrained_model")
@pytest.mark.parametrize("factor", [1.0001, float("nan")])
def test_resnet50_fails_on_a_wrong_result(run, monkeypatch, factor):
    from normkit.torch import functional

    right = functional.batch_norm
    monkeypatch.setattr(functional, "batch_norm", lambda *a, **k: right(*a, **k) * factor)
    with pytest.raises(SystemExit, match="beyond the bound"):
        run("resnet50.py", *SMALL_RESNET)
