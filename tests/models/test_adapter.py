"""The judge is the model as its user calls it, and nothing about it is guessed from the user's sample."""

import copy
import csv
import io

import numpy as np
import pytest
import torch
from oracle import EPS, Case, Wrapped, linear_case
from PIL import Image
from torch import nn

import seawall
from seawall.runtime.seeds import seeded


@pytest.fixture
def small_logits():
    """One logit, on images for which it lies within (0, 1)."""
    case = linear_case(1, count=300)
    case.model[1].weight.data /= 10
    case.model[1].bias.data /= 10
    logits = case.model(case.x)[:, 0]
    rows = ((logits > 0) & (logits < 0.5)).nonzero()[:5, 0]
    return Case(case.model, case.x[rows], torch.ones(5).long())


def test_one_logit_means_the_same_whatever_the_sample(small_logits):
    result = small_logits.audit()
    assert result.clean_accuracy == 1
    assert torch.equal(result.robust, small_logits.robust())


def test_one_score_that_could_be_either_gets_a_question():
    case = linear_case(1)
    model = Wrapped(case.model, after=lambda z: 0.5 + z / 100)
    with pytest.raises(seawall.InputError, match='scores="probabilities" or scores="logits"'):
        case.audit(model)
    assert torch.equal(case.audit(model, scores="probabilities").robust, case.robust())
    assert case.audit(model, eps=0, scores="logits").clean_predictions.unique().tolist() == [1]
    with pytest.raises(seawall.InputError, match="not probabilities"):
        case.audit(scores="probabilities")


def test_predict_gives_a_softmax_models_confidence_for_any_number_of_files(cli, tmp_path):
    source = "from torch import nn\nbuild = nn.Sequential(nn.Flatten(), nn.Linear(16, 4), nn.Softmax(1))"
    (tmp_path / "m.py").write_text(source)
    pixels = np.random.default_rng(0).integers(256, size=(2, 4, 4), dtype=np.uint8)
    for index, image in enumerate(pixels):
        Image.fromarray(image).save(tmp_path / f"{index}.png")
    name = f"{tmp_path}/m.py:build"
    own = seawall.load(name)(torch.from_numpy(pixels)[:1, None] / 255).max().item()
    for files in tmp_path / "0.png", tmp_path:
        first = next(csv.DictReader(io.StringIO(cli("predict", name, files)[1])))
        assert float(first["confidence"]) == pytest.approx(own, abs=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_large_offset_leaves_the_models_own_verdicts(case, dtype):
    model = Wrapped(case.model, after=lambda z: z.to(dtype) + 2e5)
    result, clear = case.audit(model), case.worst_lead().abs() > 0.02
    assert torch.equal(result.clean_predictions, model(case.x).argmax(1))
    assert torch.equal(result.robust[clear], case.robust()[clear])
    assert result.reliable


@pytest.mark.parametrize("mask", [-1e4, -1e9, torch.finfo().min, -torch.inf])
def test_a_masked_class_hides_no_randomness_no_batch_mates_and_no_layout(case, mask):
    def masked(scores):
        return torch.cat([scores, scores[:, :1] + mask], 1)

    plain = case.audit(Wrapped(case.model, after=masked), effort="quick")
    assert (plain.robust.tolist(), plain.reliable) == (case.robust().tolist(), True)
    assert plain.float_only_breaks == case.audit(effort="quick").float_only_breaks
    assert case.audit(Wrapped(case.model, after=lambda z: masked(z + 0.05 * torch.randn_like(z))), eps=0).draws
    assert not case.audit(Wrapped(case.model, lambda x: x - x.mean(0) / 50, masked), eps=0).reliable
    with pytest.raises(seawall.InputError, match="no channel axis"):
        Case(Wrapped(case.model, lambda x: x.transpose(1, 2), masked), case.x[:, 0], case.y).audit()


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("form", ["script", "trace", "freeze"])
def test_a_torchscript_model_gets_its_figure(case, form, tmp_path):
    model = nn.Sequential(nn.BatchNorm2d(1, eps=1e-12), case.model).eval()
    model = torch.jit.trace(model, case.x[:2]) if form == "trace" else torch.jit.script(model)
    model = torch.jit.freeze(model) if form == "freeze" else model
    result = case.audit(model, effort="quick", out=tmp_path / "audit", prove=0)
    assert (result.robust.tolist(), result.reliable) == (case.robust().tolist(), True)
    assert case.audit(model, effort="quick", out=tmp_path / "audit", prove=0).seconds == result.seconds


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_runtime_may_refuse_a_layout_with_an_error_of_its_own(channels_last):
    case = linear_case(shape=(3, 6, 6), count=20)

    def model(x):
        if (x.shape[3] == 3) != channels_last:
            raise LookupError("invalid dimensions")
        return case.model(x.permute(0, 3, 1, 2) if channels_last else x)

    assert torch.equal(Case(model, case.x.permute(0, 2, 3, 1), case.y).audit().robust, case.robust())


def test_dropout_that_was_left_on_in_an_eval_model_stays_on(case):
    model = nn.Sequential(nn.Dropout(0.1), case.model).eval()
    model[0].train()
    for form in model, nn.Sequential(model), lambda x: model(x):
        assert case.audit(form, eps=0).draws
    assert model[0].training


def test_dropout_that_was_left_on_in_a_loaded_model_stays_on(case, tmp_path):
    source = (
        "from torch import nn\nnet = nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(64, 5)).eval()\nnet[1].train()"
    )
    (tmp_path / "m.py").write_text(source)
    assert case.audit(seawall.load(f"{tmp_path}/m.py:net", mean=0.5, std=0.5), eps=0).draws


def test_dropout_beside_an_eval_part_is_switched_off_with_a_finding(case):
    result = case.audit(nn.Sequential(nn.Dropout(0.1), case.model))
    assert torch.equal(result.robust, case.robust())
    assert any("dropout" in finding for finding in result.findings)


def test_a_channels_last_model_gets_its_own_figure_or_an_error_that_names_the_layout():
    case = linear_case(shape=(3, 6, 6))
    data = case.x.permute(0, 2, 3, 1).numpy(), case.y
    identity = nn.Conv2d(3, 3, 1, bias=False)
    identity.weight.data = torch.eye(3)[..., None, None]

    def audit(*layers):
        return seawall.audit(Wrapped(nn.Sequential(*layers[1:]), before=layers[0]), data, EPS["linf"], progress=False)

    assert torch.equal(audit(lambda x: x.permute(0, 3, 1, 2), identity, case.model).robust, case.robust())
    assert torch.equal(audit(None, identity, case.model).robust, case.robust())
    with pytest.raises(seawall.InputError, match="channels-last"):
        audit(lambda x: x.permute(0, 3, 1, 2), case.model)


def test_signals_with_one_axis_get_their_figure():
    case = linear_case(shape=(1, 2, 30))
    identity = nn.Conv1d(2, 2, 1, bias=False)
    identity.weight.data = torch.eye(2)[..., None]
    result = seawall.audit(nn.Sequential(identity, case.model), (case.x[:, 0], case.y), EPS["linf"], progress=False)
    assert torch.equal(result.robust, case.robust())


def test_a_model_that_pools_signals_over_time_gets_their_figure():
    case = linear_case(shape=(1, 1, 16))
    signals = case.x[:, 0].repeat(1, 6, 1)
    result = Case(lambda x: case.model[1](x.mean(1)), signals, case.y).audit()
    assert torch.equal(result.robust, case.robust())


def test_signals_are_never_transposed_silently():
    case = linear_case(shape=(1, 4, 16))
    signals = case.x[:, 0].transpose(1, 2)
    with pytest.raises(seawall.InputError, match=r"no channel axis.*x\[:, 0\]"):
        Case(lambda x: case.model(x.transpose(1, 2)), signals, case.y).audit()
    mended = Case(lambda x: case.model(x[:, 0].transpose(1, 2)), signals[:, None], case.y)
    assert torch.equal(mended.audit().robust, case.robust())


def test_a_generator_of_the_models_own_is_not_taken_for_a_second_layout(case):
    generator = torch.Generator().manual_seed(0)
    model = Wrapped(case.model, after=lambda z: z + torch.randn(z.shape, generator=generator))
    assert Case(model, case.x[:, 0], case.y).audit(eps=0).draws


@pytest.mark.parametrize("batch_size", [1, None])
def test_a_model_that_takes_one_image_gets_the_bare_figure(batch_size):
    case, sizes = linear_case(count=10), set()

    def model(x):
        sizes.add(len(x))
        return case.model[1](x.view(64))

    result = case.audit(model, batch_size=batch_size, effort="quick")
    assert torch.equal(result.robust, case.robust())
    assert result.reliable
    assert sizes == {1} or batch_size is None


class Stateful(nn.Module):
    def __init__(self, model, step):
        super().__init__()
        self.model, self.step, self.last, self.history = model, step, None, []
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x):
        return self.model(self.step(self, x))


def running_mean(self, x):
    self.mean = 0.9 * self.mean + 0.1 * x.mean().detach()
    return x - self.mean


def hidden_state(self, x):
    self.last = x.detach() if self.last is None else (self.last + x.detach()) / 2
    return x + self.last / 10


def growing_list(self, x):
    self.history.append(len(x))
    return x + len(self.history) / 100


def nudged_weights(self, x):
    self.model[1].weight.data += 0.01 * torch.arange(5.0)[:, None]
    return x


def adapts_at_test_time(self, x):
    with torch.enable_grad():
        self.model(x).softmax(1).square().sum().backward()
    return x


@pytest.mark.parametrize("step", [running_mean, hidden_state, growing_list, nudged_weights, adapts_at_test_time])
def test_a_model_that_keeps_state_is_refused_and_put_back(case, step):
    model = Stateful(case.model, step)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    with pytest.raises(seawall.InputError, match="keeps state between calls"):
        case.audit(model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert (model.last, model.history) == (None, [])


@pytest.mark.parametrize("memory", [0, 0.99])
def test_state_in_a_closure_is_refused(case, memory):
    level = [0.0]

    def model(x):
        scores, level[0] = case.model(x + level[0]), memory * level[0] + 0.1 * float(x.mean())
        return scores

    with pytest.raises(seawall.InputError, match="keeps state between calls"):
        case.audit(model)


def test_a_models_own_log_of_its_calls_is_no_state(case):
    model = Stateful(case.model, lambda self, x: self.history.append(len(x) * (1 + x.requires_grad)) or x)
    result = case.audit(model)
    assert (result.reliable, result.passes) == (True, sum(model.history))


def test_a_model_that_rounds_its_own_input_gets_the_pixels_whole(case):
    half, given = copy.deepcopy(case.model).bfloat16(), set()

    def model(x):
        given.add(x.dtype)
        return half(x.bfloat16())

    assert case.audit(model, effort="quick").reliable
    assert given == {torch.float32}


def test_verdicts_are_never_made_in_tf32(case):
    modes = {True: set(), False: set()}

    def model(x):
        modes[x.requires_grad].add(torch.backends.cudnn.conv.fp32_precision)
        return case.model(x + 0.5 * (torch.backends.cudnn.conv.fp32_precision == "tf32") * torch.eye(8) / 255)

    result = case.audit(model)
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"
    assert (modes[True], modes[False] > {"tf32"}) == ({"tf32"}, True)
    assert torch.equal(case.model(result.adversarial).argmax(1) == case.y, result.robust)
    assert torch.equal(result.clean_predictions, case.model(case.x).argmax(1))


@pytest.mark.parametrize("matmul", ["highest", "high", "medium"])
def test_a_model_may_use_torchs_older_precision_switches(case, matmul):
    def switches():
        return torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32

    def model(x):
        seen.add(switches())
        with torch.backends.cudnn.flags(enabled=False):
            return case.model(x)

    seen = set()
    torch.set_float32_matmul_precision(matmul)
    try:
        before = switches()
        case.audit(model, eps=0)
        assert (switches(), torch.get_float32_matmul_precision()) == (before, matmul)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert (False, False) in seen


class Recurrent(nn.Module):
    """Like cuDNN, it refuses a backward pass in eval mode for as long as that library is switched on."""

    def __init__(self):
        super().__init__()
        self.rnn, self.last = nn.GRU(8, 8, batch_first=True), nn.Linear(8, 5)

    def forward(self, x):
        if x.requires_grad and torch.backends.cudnn.enabled and self.refuses:
            raise RuntimeError("cudnn RNN backward can only be called in training mode")
        return self.last(self.rnn(10 * x[:, 0] - 5)[0].mean(1))


def test_an_rnn_is_audited_without_cudnn(case):
    with seeded(0):
        model, results = Recurrent(), []
    for model.refuses in False, True:
        results.append(Case(model, case.x, model(case.x).argmax(1)).audit(effort="quick"))
    assert torch.equal(results[0].adversarial, results[1].adversarial)
    assert results[1].reliable
    assert torch.backends.cudnn.enabled
