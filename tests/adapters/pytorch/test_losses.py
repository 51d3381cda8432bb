"""An eval step's loss, where no loss module gives it."""

import pickle
import warnings

import pytest
import torch
from pytest import approx
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.nn.functional import cross_entropy

from otel_ml.adapters.pytorch import private
from tests.adapters.pytorch.nets import Net, data, evaluate, loader, setup, train
from tests.recorded import Recorded, python

either_way = pytest.mark.parametrize(
    "batches", [loader, lambda count: [data()] * count], ids=["loader", "list"]
)


def hot(y):
    return F.one_hot(y, 3).float()


def signs(y):
    return 1 - 2 * (y % 2).float()


LOSSES = {
    "mse_loss": lambda x, y, **how: F.mse_loss(x, hot(y), **how),
    "l1_loss": lambda x, y, **how: F.l1_loss(x, hot(y), **how),
    "smooth_l1_loss": lambda x, y, **how: F.smooth_l1_loss(x, hot(y), **how),
    "huber_loss": lambda x, y, **how: F.huber_loss(x, hot(y), **how),
    "soft_margin_loss": lambda x, y, **how: F.soft_margin_loss(x, hot(y), **how),
    "cross_entropy_loss": cross_entropy,
    "nll_loss_nd": F.nll_loss,
    "binary_cross_entropy": lambda x, y, **how: F.binary_cross_entropy(x.sigmoid(), hot(y), **how),
    "binary_cross_entropy_with_logits": lambda x, y, **how: F.binary_cross_entropy_with_logits(
        x, hot(y), **how
    ),
    "kl_div": lambda x, y: F.kl_div(x.log_softmax(1), hot(y), reduction="batchmean"),
    "ctc_loss": lambda x, y: F.ctc_loss(x[:, None].log_softmax(2), torch.tensor([[1, 2]]), [8], [2]),
    "poisson_nll_loss": lambda x, y: F.poisson_nll_loss(x, hot(y)),
    "cosine_embedding_loss": lambda x, y: F.cosine_embedding_loss(x, hot(y), signs(y)),
    "hinge_embedding_loss": lambda x, y: F.hinge_embedding_loss(x[:, 0], signs(y)),
    "margin_ranking_loss": lambda x, y: F.margin_ranking_loss(x[:, 0], x[:, 1], signs(y)),
    "triplet_margin_loss": lambda x, y: F.triplet_margin_loss(x, hot(y), x.flip(0)),
    "multi_margin_loss": F.multi_margin_loss,
    "multilabel_margin_loss": lambda x, y: F.multilabel_margin_loss(x, hot(y).long()),
}


def test_torch_has_every_operator_that_we_know():
    assert {name for _, name, _ in private.loss_operators()} == set(LOSSES)


@pytest.mark.parametrize("name", LOSSES)
def test_each_function_gives_the_eval_loss(record, name):
    with record() as recorded:
        model, optimizer, _ = setup()
        trained = train(model, optimizer, LOSSES[name], loader(3))
        evaluated = evaluate(model, LOSSES[name], loader(2))
    assert recorded.values("loss") == trained
    assert recorded.values("loss", "eval") == approx(evaluated)
    assert recorded.run.tensor_names(collection="losses") == ["loss_output_0"]


@pytest.mark.parametrize(
    "loss", [*list(LOSSES.values())[:9], lambda x, y, **how: cross_entropy(x, hot(y), **how)]
)
@pytest.mark.parametrize("in_training", ["mean", "sum"])
def test_a_sum_in_evaluation_is_reduced_as_in_training(record, loss, in_training):
    def like_training(x, y):
        return loss(x, y, reduction=in_training)

    with record() as recorded:
        model, optimizer, _ = setup()
        train(model, optimizer, like_training, loader(1))
        evaluate(model, lambda x, y: loss(x, y, reduction="sum"), loader(2))
    assert recorded.values("loss", "eval") == approx(evaluate(model, like_training, loader(2)), rel=1e-5)


@pytest.mark.parametrize("criterion", [nn.CrossEntropyLoss(), cross_entropy], ids=["module", "function"])
def test_a_function_that_training_does_not_use_is_a_metric(record, criterion):
    def with_a_metric(x, y):
        F.l1_loss(x, hot(y))
        return criterion(x, y)

    with record() as recorded:
        model, optimizer, _ = setup()
        train(model, optimizer, criterion, loader(1))
        losses = evaluate(model, with_a_metric, loader(2))
    assert recorded.values("loss", "eval") == losses


def test_so_is_such_a_module_unless_evaluation_has_no_other(record):
    with record() as recorded:
        model, optimizer, criterion = setup()
        train(model, optimizer, criterion, loader(1))
        losses = evaluate(model, lambda x, y: (nn.L1Loss()(x, hot(y)), criterion(x, y))[1], loader(2))
        losses += evaluate(model, nn.NLLLoss(), loader(1))
    assert recorded.values("loss", "eval") == losses
    assert "L1Loss_output_0" in recorded.run.tensor_names(collection="losses")


def test_a_loss_module_stands_over_functions(record):
    with record() as recorded:
        losses = evaluate(Net(), lambda x, y: (cross_entropy(2 * x, y), nn.NLLLoss()(x, y))[1], loader(2))
    assert recorded.values("loss", "eval") == losses


@either_way
def test_validation_that_forgot_both_eval_and_no_grad(record, batches):
    with record() as recorded:
        (model, optimizer, _), losses = setup(), []
        for _ in range(3):
            train(model, optimizer, cross_entropy, batches(20))
            losses += [cross_entropy(model(x), y).item() for x, y in batches(2)]
    assert recorded.counts == {"train": 60, "eval": 6}
    assert recorded.values("loss", "eval") == losses


class Scoring(Net):
    """Its loss is written out by hand, and it returns another scalar too."""

    def __init__(self, pack):
        super().__init__()
        self.pack = pack

    def forward(self, x, y):
        scores = super().forward(x)
        return self.pack(scores, scores.square().mean(), -scores.log_softmax(1).gather(1, y[:, None]).mean())


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda scores, other, loss: loss, lambda output: output),
        (lambda scores, other, loss: (scores, other, loss), lambda output: output[2]),
        (lambda scores, other, loss: {"size": other, "total": loss}, lambda output: output["total"]),
    ],
    ids=["alone", "tuple", "dict"],
)
def test_a_model_returns_in_evaluation_what_was_back_propagated_in_training(record, pack, unpack, compiled):
    torch._dynamo.reset()
    with record() as recorded:
        model = Scoring(pack)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        call = torch.compile(model, backend="aot_eager") if compiled else model
        (unpack(call(*data())) / 2).backward()
        optimizer.step()
        with torch.no_grad():
            losses = [unpack(call(x, y)).item() for x, y in loader(2)]
    assert recorded.values("loss", "eval") == losses


def test_a_loss_that_the_model_names_is_not_added_to(record):
    with record() as recorded, torch.no_grad():
        model, losses = Scoring(lambda scores, other, loss: {"logits": scores, "loss": loss}), []
        for x, y in loader(2):
            losses.append((output := model(x, y))["loss"].item())
            cross_entropy(output["logits"], y)
    assert recorded.values("loss", "eval") == losses


def test_serving_is_not_taken_for_evaluation(tmp_path):
    """Not for a scalar that is returned, a loss inside the model, or a score for each sample."""
    script = """
        import torch
        from torch.nn.functional import mse_loss
        class Quantizer(torch.nn.Linear):
            def forward(self, x):
                x = super().forward(x)
                return x, mse_loss(x, x.round())
        model = Quantizer(4, 4)
        with torch.no_grad():
            for x in torch.randn(3, 2, 4):
                mse_loss(model(x)[0], x, reduction="none")
    """
    python(script, tmp_path, OTEL_ML_ENABLED="true", OTEL_ML_OUT_DIR="run")
    assert Recorded(tmp_path / "run").counts == {"predict": 3}


def test_a_loss_that_is_only_logged_is_no_step(record):
    with record() as recorded:
        weight = torch.zeros(4, 3, requires_grad=True)
        optimizer = torch.optim.SGD([weight], 0.1)
        for x, y in loader(4):
            train(lambda x: x @ weight, optimizer, cross_entropy, [(x, y)])
            with torch.no_grad():
                cross_entropy(x @ weight, y)
    assert recorded.counts == {"train": 4}


def all_three(x: torch.Tensor, y: torch.Tensor):
    return F.mse_loss(x, y) + F.binary_cross_entropy_with_logits(x, y) + torch.kl_div(x, y).sum()


@pytest.mark.filterwarnings("ignore")
def test_tracers_and_compilers_see_the_same_functions(record):
    def outcomes():
        torch._dynamo.reset()
        backend = CompileCounter()
        made = [
            torch.compile(all_three, backend=backend, fullgraph=True),
            torch.jit._script.script(all_three),
            torch.jit._trace.trace(all_three, inputs),
            pickle.loads(pickle.dumps(torch.fx.symbolic_trace(all_three))),
            lambda x, y: torch.vmap(all_three)(x, y).mean(),
            make_fx(lambda x, y: all_three(model(x), y))(*inputs),
        ]
        return [each(*inputs).item() for each in made], backend.frame_count, backend.op_count

    inputs, model = (torch.rand(2, 3), torch.rand(2, 3)), nn.Sequential(nn.Linear(3, 3), nn.Sigmoid())
    with record():
        on = outcomes()
    assert on == outcomes()


def test_operators_still_compile_and_pickle_if_dynamo_first_meets_our_wrappers(tmp_path):
    source = """
        import pickle, torch, otel_ml
        from torch import kl_div

        def check(operator):
            torch._dynamo.reset()
            x = torch.rand(3)
            torch.compile(lambda x: operator(x, x), backend="eager", fullgraph=True)(x)
            assert pickle.loads(pickle.dumps(operator))(x, x).equal(kl_div(x, x))

        with otel_ml.init(out_dir="run"):
            import torch._dynamo
            assert torch.kl_div is not kl_div
            check(torch.kl_div)
            check(kl_div)
        check(torch.kl_div)
        print("same")
    """
    assert python(source, tmp_path).stdout == "same\n"


def test_a_functions_warning_still_names_the_programs_line(record):
    with record(), warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        F.mse_loss(Net()(data()[0]), torch.zeros(3))
    assert [each.filename for each in said] == [__file__]
