"""``chunks`` pipelines a batch, with the whole batch's results or an error that says why not."""

import copy
import pickle
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence
from torch.utils.checkpoint import checkpoint

from branchpar import (
    Args,
    BranchGraph,
    CapturedStep,
    Each,
    FallbackWarning,
    NoChunk,
    Node,
    ParallelBranches,
    describe,
    parallelize,
)
from branchpar.core.dispatch.compiled import CompiledOp
from branchpar.core.dispatch.ops import Op
from branchpar.core.placement import visible_accelerators
from tests.loop import CALLS, Apply, Unseen, assert_close, mlp, pair, runs_as, training
from tests.spreading import Decoder, assert_same_values, gpus, moved, stack, whole_loop

two = pytest.mark.accelerators(2)
PLACES = [str(device) for device in visible_accelerators()[:4]] or ["cpu"]


class Joining(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Decoder(3)

    def forward(self, *parts):
        return self.inner(sum(parts).relu_())


def test_branches(placement, options, device):
    model, loop = pair([mlp(), stack(2), mlp()], placement, "cat", chunks=3, **options)
    assert_same_values(model, loop, training(device, (7, 4)), CALLS)


@st.composite
def graphs(draw):
    """For each node, its sources and its devices."""
    devices = st.lists(st.sampled_from(PLACES), min_size=1, max_size=3, unique=True)
    return [
        (draw(st.lists(st.integers(0, index), min_size=1, max_size=2)), draw(devices))
        for index in range(draw(st.integers(1, 4)))
    ]


@given(graphs(), st.integers(1, 4), st.integers(4, 7), st.sampled_from(["auto", "threads"]))
def test_random_graphs(device, wiring, chunks, rows, strategy):
    modules = nn.ModuleList([Joining() for _ in wiring])
    oracle = copy.deepcopy(modules).to(device)

    def whole(x):
        values = [x]
        for module, (sources, _) in zip(oracle, wiring, strict=True):
            values.append(module(*(values[source] for source in sources)))
        return tuple(values[1:])

    oracle.forward = whole
    nodes = {
        f"n{index + 1}": Node(module, *(f"n{source}" for source in sources))
        for index, (module, (sources, _)) in enumerate(zip(modules, wiring, strict=True))
    }
    options = {"devices": [devices for _, devices in wiring], "strategy": strategy}
    graph = BranchGraph(nodes, inputs=["n0"], outputs=list(nodes), chunks=chunks, **options)
    assert_same_values(graph, oracle, training(device, (rows, 4)), 2)


def pipeline(kind, device, branch=None, **options):
    """Return a model with three chunks on two devices, and its oracle."""
    oracle = nn.Sequential(mlp(), branch or Decoder(), mlp())
    first, middle, last = whole = copy.deepcopy(oracle)
    options["chunks"], both = 3, gpus(0, 1)
    if kind == "branches":
        model = ParallelBranches([whole], [both], merge="sum", **options)
    elif kind == "parallelize":
        model = parallelize(whole, devices=both, **options)
    else:
        nodes = {"a": Node(first, "x"), "b": Node(middle, "a"), "f": Node(torch.clone, "b")}
        devices = {"a": device, "b": both if kind == "spread node" else both[1], "c": device}
        nodes["c"] = Node(last, "f")
        model = BranchGraph(nodes, inputs=["x"], outputs="c", devices=devices, **options)
    return model, moved(oracle, device)


kinds = pytest.mark.parametrize("kind", ["branches", "graph", "spread node", "parallelize"])


@two
@kinds
@pytest.mark.parametrize("strategy", ["auto", "sequential"])
def test_eagerly(kind, strategy, device):
    model, oracle = pipeline(kind, device, Decoder(is_tied=True), strategy=strategy)
    assert_same_values(model, oracle, training(device, (7, 4)))
    with torch.inference_mode():
        assert_same_values(model, oracle, lambda m: m(torch.randn(4, 4).to(device)))
    assert "3 chunks, which flow through" in " ".join(str(describe(model)).split())


@two
@pytest.mark.parametrize("kind", ["graph", "spread node"])
def test_static_nodes_replay_each_chunk(kind, device):
    calls = Unseen()
    model, oracle = pipeline(kind, device, static=True)
    model["a"].register_forward_hook(lambda *_: calls.append(1))
    assert_same_values(model, oracle, training(device, (7, 4)), 8)
    before = len(calls)
    assert_same_values(model, oracle, training(device, (7, 4)))
    assert len(calls) == before and runs_as(model)[1] == runs_as(model)[-1] == "replay"


@pytest.mark.accelerators(1)
@pytest.mark.parametrize("count", [1, pytest.param(2, marks=two)])
def test_a_static_model_replays_all_chunks(count, device):
    oracle = Decoder()
    model = parallelize(copy.deepcopy(oracle), devices=gpus(*range(count)), chunks=3, static=True)
    with torch.set_grad_enabled(count == 1):
        step = training(device, (7, 4)) if count == 1 else lambda m: m(torch.randn(7, 4).to(device))
        assert_same_values(model, oracle.to(device), step, 8)
    assert set(runs_as(model)) == {"replay"}


def steps_of(model, oracle):
    def step_of(module, wrap):
        optimizer = torch.optim.SGD(module.parameters(), 0.1)

        def train(x):
            optimizer.zero_grad()
            outputs = module(x)
            (loss := (outputs @ outputs.T).logsumexp(1).mean()).backward()  # It mixes all samples.
            optimizer.step()
            return loss.detach()

        return wrap(train, optimizer)

    return {model: step_of(model, CapturedStep), oracle: step_of(oracle, lambda step, _: step)}


@two
@kinds
@pytest.mark.parametrize("is_reentrant", [None, False])
def test_in_a_captured_step(kind, is_reentrant, device):
    model, oracle = pipeline(kind, device, Decoder(2, is_reentrant=is_reentrant))
    steps = steps_of(model, oracle)
    assert_same_values(model, oracle, lambda m: steps[m](torch.randn(7, 4).to(device)), 7)
    assert "replay" in repr(steps[model])


@pytest.mark.accelerators(1)
def test_a_captured_step_notices_a_new_count(device):
    sizes = Unseen()
    branch = Apply(lambda self, x: sizes.append(len(x)) or self.linear(x))
    model, oracle = pair([branch], device, "cat", chunks=2)
    steps = steps_of(model, oracle)
    for model.chunks in (2, 3):
        assert_same_values(model, oracle, lambda m: steps[m](torch.randn(6, 4).to(device)), 7)
    assert {2, 3} <= set(sizes)


@two
@kinds
@pytest.mark.parametrize("where", ["inside", "inside reentrant", "around", "around reentrant"])
def test_checkpoints_repeat_the_draws(kind, where, device):
    is_reentrant, plain = "reentrant" in where, Decoder(3, dropout=0.5)
    inside = copy.deepcopy(plain)
    inside.is_reentrant = is_reentrant if "inside" in where else None
    model, oracle = (torch.manual_seed(0) and pipeline(kind, device, b)[0] for b in (inside, plain))
    if "around" in where:
        model = nn.ModuleList([inner := model])
        model.forward = lambda x: checkpoint(inner, x, use_reentrant=is_reentrant)
    assert_same_values(model, oracle, training(device, (7, 4)), 2)


@two
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_an_unmodified_llama(is_checkpointed, device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=9, num_attention_heads=2, **sizes)
    oracle = whole_loop(branches := [transformers.LlamaModel(config)], device)[0]
    if is_checkpointed:
        branches[0].gradient_checkpointing_enable()
    model = ParallelBranches(branches, [gpus(0, 1)], merge="sum", chunks=2)

    def step(module):
        tokens, mask = torch.randint(9, (5, 6)), torch.arange(6) < torch.arange(2, 7)[:, None]
        output = module(tokens.to(device), attention_mask=mask.to(device), use_cache=False)
        output.last_hidden_state[:, :2].sin().sum().backward()
        return output.last_hidden_state[:, :2]

    assert_same_values(model, oracle, step, 2, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("count", [1, pytest.param(2, marks=pytest.mark.gpus(2))])
def test_autocast(count, device):
    if device.type == "sim":
        pytest.skip("the simulator has no autocast")
    oracle = whole_loop(branches := [stack(4)], device)
    model = ParallelBranches(branches, [PLACES[:count]], merge="cat", chunks=3)
    for module in (model, oracle):
        module.forward = torch.autocast(device.type, torch.bfloat16)(module.forward)
    assert model(torch.ones(3, 4).to(device)).dtype == torch.bfloat16
    assert_same_values(model, oracle, training(device, (7, 4)), rtol=0.03, atol=0.01)


def test_draws_and_hooks_are_those_of_a_loop_over_the_chunks(placement, device):
    model, loop = pair([mlp(nn.Dropout()) for _ in placement], placement, "cat", chunks=3)
    whole, sizes = loop.forward, []
    loop.forward = lambda x: torch.cat([whole(chunk) for chunk in x.tensor_split(3)])
    model[0].register_forward_hook(lambda _, args, __: sizes.append(len(args[0])))
    assert_same_values(model, loop, training(device, (8, 4)))
    assert sizes == [3, 3, 2] * 3


@pytest.mark.parametrize("chunks", [1, 2])
def test_arguments_and_outputs_in_containers(chunks, device):
    def forward(self, batch, mask, *, scale):
        y = self.linear(batch["x"].mul_(scale)) @ mask
        return {"y": y, "more": (y.sum(1), None, "text")}

    model = ParallelBranches([Apply(forward), Apply(forward)], device, chunks=chunks)
    x, mask = torch.randn(2, 5, 4).to(device), torch.randn(4, 4).to(device).requires_grad_()
    expected = [b({"x": x[i].clone()}, mask, scale=i + 2) for i, b in enumerate(model)]
    calls = [Args({"x": x[i].clone()}, NoChunk(mask), scale=i + 2) for i in range(2)]
    results = []
    for outputs in (model(Each(calls)), expected):
        assert [output.pop("more")[1:] for output in outputs] == [(None, "text")] * 2
        results.append((list(outputs), torch.autograd.grad(outputs[1]["y"].sum(), mask)))
    assert_close(*results)


def test_no_chunk_in_every_front_end(device):
    x, mask = torch.randn(5, 4).to(device), torch.randn(4, 4).to(device)
    for chunks in (1, 2):
        module, nodes = Apply(lambda _, x, mask: x @ mask), {"y": Node(torch.matmul, "x", "mask")}
        for model in (
            BranchGraph(nodes, inputs=["x", "mask"], outputs="y", chunks=chunks),
            parallelize(module, chunks=chunks),
            ParallelBranches([module], device, merge="sum", chunks=chunks).only(0),
        ):
            assert_close(model(x, mask=NoChunk(mask)), x @ mask)
            assert_close(torch.func.vjp(lambda x, m=model: m(x, NoChunk(mask)), x)[0], x @ mask)


def test_a_pickle_keeps_the_count():
    for model in (ParallelBranches([mlp()], chunks=3), parallelize(mlp(), chunks=3)):
        with pytest.raises(ValueError, match="chunks=3 is more than the batch's 2 samples"):
            pickle.loads(pickle.dumps(model))(torch.ones(2, 4))


@pytest.mark.parametrize("chunks", [0, 2.0, True, None])
def test_a_bad_count(chunks):
    with pytest.raises(ValueError, match="chunks must be a positive integer"):
        ParallelBranches([mlp()], chunks=chunks)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (torch.ones(4, 4), r"shapes are \(6, 4\), \(4, 4\)"),
        (torch.ones(()), r"shapes are \(6, 4\), \(\)"),
        ((1,) * 6, "is a tuple of 6 values"),
        (np.ones(6), "is a ndarray"),
        ([1] * 6, "is a list of 6 values"),
        (SimpleNamespace(x=torch.ones(6)), "is a SimpleNamespace that holds tensors"),
        (pack_sequence([torch.ones(6)]), "is a PackedSequence"),
    ],
)
def test_arguments_that_cannot_be_split(other, message):
    seen = []
    model = ParallelBranches([Apply(lambda _, x, other: seen.append(other) or x)], chunks=2)
    with pytest.raises((ValueError, TypeError), match=f"(?s){message}.*NoChunk"):
        model(torch.ones(6, 4), other)
    assert not seen
    model(torch.ones(6, 4), NoChunk(other))
    assert list(map(type, seen)) == [type(other)] * 2


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[0, 0], r"shapes \[\(\), \(\)\]"),
        (lambda x: torch.ones(len(x), len(x)), r"shapes \[\(3, 3\), \(2, 2\)\]"),
        (lambda x: [4] * len(x), "is a list of values"),
        (lambda x: (x, len(x)), "is 3 for one chunk only"),
        (list, "has another form"),
        (lambda x: SimpleNamespace(x=x), "is a SimpleNamespace"),
    ],
)
def test_outputs_that_cannot_be_joined(function, message):
    model = ParallelBranches({"a": Apply(lambda _, x: function(x))}, chunks=2)
    with pytest.raises(ValueError, match=f"one of branch 'a' .*{message}"):
        model(torch.ones(5, 4))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.BatchNorm1d(5), "'1' in branch '0' normalises with the statistics"),
        (
            lambda: Apply(
                lambda s, x: (
                    functional.batch_norm(x, None, None, training=s.training) if s.training else x
                )
            ),
            "batch_norm at test_chunks.py",
        ),
        (lambda: nn.InstanceNorm1d(5, track_running_stats=True), "mean.* mixes the samples"),
        (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), "tensor '_u'"),
    ],
)
def test_work_that_depends_on_the_whole_batch(make, message):
    branch, x = nn.Sequential(nn.Linear(4, 4), make()), torch.randn(6, 5, 4)
    model, before = ParallelBranches([branch], chunks=2), copy.deepcopy(branch.state_dict())
    for _ in range(2):
        with pytest.raises(ValueError, match=message):
            model(x)
    assert_close(branch.state_dict(), before)
    assert_close(model.eval()(x)[0], branch(x))


def test_a_norm_that_begins_to_train_later():
    model = ParallelBranches([mlp(nn.BatchNorm1d(4))], chunks=2).eval()
    for _ in range(3):
        model(torch.randn(6, 4))
    model[0][1].train()
    with pytest.raises(ValueError, match="statistics of the batch"):
        model(torch.randn(6, 4))


@pytest.mark.parametrize("kind", [nn.GRU, nn.TransformerEncoderLayer])
def test_sequences_with_time_first(kind, device):
    place = "cpu" if device.type == "sim" else device

    def model(batch_first):
        more = {"num_layers": 2, "dropout": 0.5} if kind is nn.GRU else {}
        layer = kind(4, 2, batch_first=batch_first, **more).to(place)
        return Apply(lambda s, x: s.layer(x)[0] if kind is nn.GRU else s.layer(x), layer=layer)

    x = torch.randn(6, 3, 4).to(place)  # A chunk has as many rows as the second axis.
    with pytest.raises(ValueError, match=r"(?s)mixes the samples.*batch_first=True"):
        parallelize(model(False), chunks=2)(x)
    right = parallelize(layer := model(True), chunks=2)
    assert len(right(x)) == 6
    assert_close(right.eval()(x), layer(x), rtol=1e-3, atol=1e-3)


def assigning(self, x):
    self.table = self.table + x.detach()[0]
    return x


NEEDS_THE_WHOLE = {
    "mm at test_chunks.py.* mixes": lambda s, x: functional.linear(s.linear(x), x.tanh()),
    "bmm.* mixes": lambda s, x: torch.einsum("id,jd->ij", s.linear(x), x),
    "mean.* mixes": lambda s, x: x - s.linear(x).mean(0),
    "softmax.* mixes": lambda s, x: s.linear(x).T.softmax(dim=-1).T,
    "std.* mixes": lambda s, x: x / x.std(),
    "norm.* mixes": lambda s, x: functional.normalize(x, dim=0),
    "cumprod.* mixes": lambda s, x: x.cumprod(0),
    "max.* mixes": lambda s, x: x / x.abs().max().item(),
    "(amax|sub).* mixes": lambda s, x: x - x.amax(0),
    "sub.* mixes": lambda s, x: x - x[:1],
    "sum.* mixes": lambda s, x: x if (x > 0).float().sum() > 9 else -x,
    "convolution.* mixes": lambda s, x: functional.conv1d(x.T, x.new_ones(4, 4, 3), padding=1).T,
    "(sort|rows).*": lambda s, x: x.sort(0).values,
    "sort at.* mixes": lambda s, x: x * x.argsort(0),
    "argmax.* mixes": lambda s, x: x * x.argmax(0),
    "topk.* mixes": lambda s, x: x * torch.zeros_like(x).scatter(0, x.topk(2, dim=0).indices, 1.0),
    "mean at.* mixes": lambda s, x: x + (x @ x.new_zeros(4, 4)).mean(0),
    "rows are not": lambda s, x: s.lstm(x.view(4, 2, 2))[1],
    "rows are not the samples": lambda s, x: s.linear(x).T,
    "in their order": lambda s, x: x.roll(1, 0),
    "'table' of branch '0' changes": assigning,
    "'table' of branch '0' changes with": lambda s, x: x + s.table.data[:4].add_(0.1),
    "'latest' of branch '0'": lambda s, x: setattr(s, "latest", x * 2) or x,
}


@pytest.mark.parametrize("message", NEEDS_THE_WHOLE)
def test_square_chunks_do_not_hide_what_needs_the_whole_batch(message, static, device):
    branch = Apply(NEEDS_THE_WHOLE[message], lstm=nn.LSTM(2, 4, 4, batch_first=True))
    branch.register_buffer("table", torch.zeros(4))
    place = "cpu" if device.type == "sim" and "rows" in message else device
    model = ParallelBranches([branch], place, chunks=2, static=static)
    for _ in range(2):
        with pytest.raises(ValueError, match=message):
            model(torch.randn(8, 4).to(place))
    assert not branch.table.any()


@pytest.mark.parametrize(
    "batch",
    [
        torch.ones(8, 4),
        torch.randn(2, 4),
        torch.rand(512, 4).bfloat16(),
        torch.ones(8, 4, dtype=torch.long),
        torch.randn(4).expand(8, 4),
        torch.randn(11).unfold(0, 4, 1),
        torch.arange(32).view(8, 4),
    ],
)
def test_mixing_shows_in_any_batch(batch, device):
    def forward(self, x):
        x = x if x.is_floating_point() else self.table(x)
        return functional.dropout(x) - (x.mean(0) if self.training else 0)

    model = ParallelBranches([Apply(forward, table=nn.Embedding(32, 4))], device, chunks=2)
    with pytest.raises(ValueError, match="mixes the samples"):
        model(batch.to(device))
    assert len(model.eval()(batch.to(device))[0]) == len(batch)


def test_mixing_shows_in_arguments_that_overlap(device):
    def forward(self, before, after):
        return before + after - (before.mean(0) if self.training else 0)

    series = torch.randn(9, 5).to(device)
    for batch in (series[:, :-1], series[:, 1:]), (series[:-1], series[1:]):
        model = parallelize(Apply(forward), chunks=2)
        with pytest.raises(ValueError, match="mixes the samples"):
            model(*batch)
        assert_close(model.eval()(*batch), sum(batch))


def test_integers_mix_too(device):
    images = torch.arange(32, dtype=torch.uint8).view(8, 4).to(device)
    with pytest.raises(ValueError, match="mixes the samples"):
        parallelize(Apply(lambda _, x: x / x.max()), chunks=2)(images)


def by_columns(self, x):
    """Any value but the column's own would be out of range."""
    years = (x[:, 2].float() - 2000).long()
    return self.few(x[:, 0]) + self.many(x[:, 1]) + self.few(years)


def in_bags(self, x):
    lengths = x[:, 0] + 1
    ids = x[:, 1:2].expand(-1, 3)[torch.arange(3, device=x.device) < lengths[:, None]]
    return functional.embedding_bag(ids, self.many.weight, lengths.cumsum(0) - lengths)


def scattering(self, x):
    mask = x[:, :2] % 2 == 0
    zeros = torch.zeros(len(x), 2, 4, device=x.device)
    return zeros.masked_scatter(mask[..., None], self.many(x[:, :2][mask]))


@pytest.mark.parametrize("function", [by_columns, "compiled", in_bags, scattering])
def test_the_watch_tries_no_bad_index(function, device, monkeypatch):
    """On a GPU, that would end the process."""
    if device.type == "sim":
        pytest.skip("the run on the CPU covers it")
    errors, is_compiled = [], function == "compiled"

    def noting(run):
        def noted(op):
            try:
                return run(op)
            except Exception as error:
                errors.append(error)
                raise

        return noted

    for kind in (Op, CompiledOp):
        monkeypatch.setattr(kind, "run", noting(kind.run))
    tables = {"few": nn.Embedding(3, 4), "many": nn.Embedding(99, 4)}
    module = Apply(by_columns if is_compiled else function, **tables).to(device)
    columns = torch.randint(3, (8,)), torch.randint(50, 99, (8,)), torch.randint(2000, 2003, (8,))
    x = torch.stack(columns).T.to(device)
    model = parallelize(torch.compile(module) if is_compiled else module, chunks=2)
    assert_close(model(x), module(x))
    assert not errors


@pytest.mark.parametrize("count", [2, 3])
def test_chunks_of_one_sample(count, device):
    sizes, x = [], torch.randn(count, 4).to(device)
    branch = Apply(lambda self, x: sizes.append(len(x)) or self.linear(x)).to(device)
    model, expected = parallelize(branch, chunks=count), branch.linear(x)
    assert_close([model(x), model(x)], [expected] * 2)
    assert sizes == [2] + [1] * (2 * count - 2)
    model = parallelize(nn.utils.parametrizations.spectral_norm(branch.linear), chunks=count)
    with pytest.raises(ValueError, match="changes with each chunk"):
        model(x), model(x)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_repeats_chunks_of_one_sample(is_reentrant, device):
    model = parallelize(nn.Dropout(), chunks=3)
    for _ in range(2):
        x = torch.ones(3, 64).to(device).requires_grad_()
        (y := checkpoint(model, x, use_reentrant=is_reentrant)).sum().backward()
        assert_close(x.grad, y)


def routing(self, x):
    """Sort the samples by their expert, as a mixture of experts does."""
    weights, experts = self.linear(x).softmax(1).topk(2)
    experts, order = experts.flatten().sort()
    counts = experts.float().histc(4, 0, 3).long().tolist()
    parts = [part * (n + 1) for n, part in enumerate(x[order // 2].split(counts))]
    scaled = torch.cat(parts) * weights.flatten()[order, None] + self.linear.weight[experts]
    return torch.zeros_like(x).index_add_(0, order // 2, scaled)


def packing(self, x):
    lengths = (x > 0).sum(1).clamp(min=1).cpu()
    packed = pack_padded_sequence(x[:, :, None], lengths, batch_first=True, enforce_sorted=False)
    return self.gru(packed)[1][0]


def caching(self, x):
    if not hasattr(self, "table"):
        self.table = torch.arange(4.0, device=x.device)
    return x * self.table


@pytest.mark.parametrize(
    "function",
    [
        caching,
        routing,
        lambda s, x: torch.stack([b.zero_().add_(r) * 2 for b in [x.new_empty(4)] for r in x]),
        lambda s, x: x * x.argsort(1) * x.argmax(1, keepdim=True),
        lambda s, x: x + (x.new_zeros(4, 4) @ x.T).T + x @ x.new_zeros(4, 4),
        packing,
        lambda s, x: functional.rrelu(x, training=True).isfinite() * x,
        lambda s, x: torch.poisson(x.abs() * 9).isfinite() * x,
        lambda s, x: torch.stack([row.cumsum(0) for row in x]),
        lambda s, x: x.masked_scatter(x > 0, x[x > 0].sin()),
        lambda s, x: x.clamp(max=torch.where(x.isinf().any(), 1, 9)),
        lambda s, x: torch.view_as_real(torch.fft.rfft(x)).flatten(1),
        lambda s, x: torch.stack([x, x * 2, x * 3, x * 4]).sum(0),
        lambda s, x: (x[:, :, None] @ x[:, None]).softmax(1).mean(2),
        lambda s, x: (s.linear.weight.to(x).sum(0)[:, None] * x.T).sum(0),
        lambda s, x: s.gru(x.T[:, :, None].contiguous())[0].transpose(0, 1),
    ],
)
def test_square_chunks_raise_no_false_alarm(function, device):
    place = "cpu" if device.type == "sim" else device
    module, x = Apply(function, gru=nn.GRU(1, 4)).to(place), torch.randn(8, 4).to(place)
    assert_close(parallelize(module, chunks=2)(x), module(x))


def test_a_static_module_is_watched_again_once_it_trains(device):
    branch = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
    model, x = ParallelBranches([branch], device, chunks=2, static=True), torch.ones(4, 4)
    for _ in range(3):
        model.eval()(x.to(device))
    with pytest.raises(ValueError, match="changes with each chunk"):
        model.train()(x.to(device))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_caller_sees_writes_to_arguments_that_are_not_shared(mode, device):
    module = Apply(lambda _, x, out: out.add_(x.neg_()) * 1).to(device)
    with mode():
        x, out = torch.ones(2, 5, 4).to(device).unbind()
        parallelize(module, chunks=2)(x, out)
        assert (x == -1).all() and not out.any()
        ParallelBranches([module], chunks=2)(x, Each([out]))
        assert (x == -1).all() and (out == 1).all()


def test_a_change_to_a_container_is_refused():
    model = parallelize(Apply(lambda _, batch: batch.setdefault("y", batch["x"] * 2)), chunks=2)
    with pytest.raises(ValueError, match="dict among the arguments is changed"):
        model({"x": torch.ones(4, 4)})


@pytest.mark.accelerators(3)
@pytest.mark.parametrize("is_captured", [False, True])
@pytest.mark.parametrize("kind", ["spread", "unused output", "node"])
def test_a_step_waits_for_weights_that_only_a_reentrant_checkpoint_sees(kind, is_captured, device):
    def with_unused(self, x):
        return checkpoint(lambda h: (self.far(h), h * 2), x, use_reentrant=True)[0]

    middle = {
        "spread": Decoder(6, is_reentrant=True),
        "unused output": Apply(with_unused, far=nn.Linear(4, 4)),
        "node": Apply(lambda self, x: checkpoint(self.linear, x, use_reentrant=True)),
    }[kind]
    place = {"spread": gpus(0, 1, 2), "unused output": {"": device, "far": 1}, "node": 1}[kind]
    oracle = nn.Sequential(mlp(), middle, mlp())
    nodes = {f"n{i}": Node(m, f"n{i - 1}") for i, m in enumerate(copy.deepcopy(oracle), 1)}
    model = BranchGraph(nodes, inputs=["n0"], outputs="n3", devices=[0, place, 2], chunks=2)
    steps = steps_of(model, oracle.to(device))
    steps[model] = steps[model] if is_captured else steps[model].step
    assert_same_values(model, oracle, lambda m: steps[m](torch.randn(5, 4).to(device)), 6)


@pytest.mark.parametrize("front_end", ["branches", "parallelize"])
def test_code_that_may_have_cuda_graphs_gets_the_whole_batch(front_end, static, device):
    branch = Apply(lambda self, x, matrix: (self.linear(x) - x.mean(0)) @ matrix).to(device)
    x, matrix = torch.randn(8, 4).to(device), torch.randn(4, 4).to(device)
    expected, options = branch(x, matrix), {"chunks": 2, "static": static}
    branch.compile(backend="eager")
    if front_end == "branches":
        model = ParallelBranches([branch], merge="sum", **options)
    else:
        model = parallelize(branch, **options)
    with pytest.warns(FallbackWarning, match="The batch stays whole"):
        assert_close(model(x, NoChunk(matrix)), expected)
    for _ in range(CALLS):
        assert_close(model(x, NoChunk(matrix)), expected)
    assert "The batch stays whole" in str(describe(model))


def last_token(self, tokens, mask):
    hidden = functional.dropout(self.table(tokens), 0.5, self.training).cumsum(1)
    last = (mask.sum(1) - 1)[:, None, None].expand(-1, 1, 4)
    return self.linear(hidden.gather(1, last)[:, 0]) - (hidden.mean() if self.mixes else 0)


@pytest.mark.parametrize(("mixes", "is_static"), [(False, False), (False, True), (True, False)])
def test_compiled_code_is_checked_and_pipelined(mixes, is_static, device):
    if device.type == "sim":
        pytest.skip("the compiler has no kernels for the simulator")
    plain = Apply(last_token, table=nn.Embedding(9, 4)).to(device)
    plain.mixes = mixes
    compiled = torch.compile(copy.deepcopy(plain))
    model = ParallelBranches([compiled], merge="sum", chunks=2, static=is_static)
    tokens, mask = torch.randint(9, (8, 5)), torch.arange(5) < torch.randint(1, 6, (8, 1))
    batch = tokens.to(device), mask.to(device)
    if mixes:
        with pytest.raises(ValueError, match=r"compiled code.* mixes the samples"):
            model(*batch)
        return

    def step(module):
        (output := module(*batch)).square().sum().backward()
        return output

    def loop_over_chunks(tokens, mask):
        return torch.cat(
            [other(*chunk) for chunk in zip(tokens.chunk(2), mask.chunk(2), strict=True)]
        )

    other = torch.compile(copy.deepcopy(plain))
    oracle = nn.ModuleList([other])
    oracle.forward = loop_over_chunks
    assert_same_values(model, oracle, step, CALLS + 2)


@pytest.mark.parametrize("mixes", [False, True])
def test_a_static_module_inside(mixes, device):
    oracle = Apply(lambda self, x: self.linear(x) - (x.mean(0) if mixes else 0)).to(device)
    inner = ParallelBranches([copy.deepcopy(oracle)], merge="sum", static=True)
    model = parallelize(inner, chunks=2)
    with pytest.raises(ValueError, match="mixes the samples") if mixes else nullcontext():
        assert_same_values(model, oracle, training(device, (8, 4)), 2 * CALLS)
