"""Full-size models from transformers, against the loop. Run `python -m profiles.full_size`."""

import copy
import io
import random
import warnings
from functools import cache, partial

import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss, normalize

from branchpar import Args, CapturedStep, Each, FallbackWarning, ParallelBranches

from .by_hand import made_on
from .harness import Bar, Contender, begin, graphed, markdown, measure, print_sections, table, timed
from .zoo import Counted

GPU = torch.device("cuda:0")
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
LARGE = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
BY_HAND = "by hand"
# Adam magnifies the rounding of bfloat16.
TIMING = {"warm_up": 18, "rounds": 5, "round_seconds": 0.4, "rtol": 0.1, "start_once": True}


def bert(**settings):
    from transformers import BertConfig, BertModel

    return made_on(GPU, lambda: BertModel(BertConfig(**NO_DROPOUT | settings)))


def tokens(batch, length):
    mask = torch.arange(length) < torch.randint(length // 2, length + 1, (batch, 1))
    ids = torch.randint(1, 30_000, (batch, length)) * mask
    return {"input_ids": ids.to(GPU), "attention_mask": mask.long().to(GPU)}


def training(weights, loss_of, wrap, *inputs):
    optimizer = torch.optim.AdamW(
        weights := list(weights), 1e-5, fused=True, capturable=wrap == BY_HAND
    )

    def step(*inputs):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = loss_of(*inputs)
        loss.backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        return loss.detach()

    if wrap == BY_HAND:
        return graphed(partial(step, *inputs))
    return partial(CapturedStep(step, optimizer) if wrap == "CapturedStep" else step, *inputs)


@cache
def vit_and_bert(dropout):
    from transformers import ViTConfig, ViTModel

    rates = dict.fromkeys(NO_DROPOUT, dropout)
    vit = made_on(GPU, lambda: ViTModel(ViTConfig(**rates)))
    return nn.ModuleDict({"image": vit, "text": bert(**rates)})


def layers_of(tower):
    return next(module for module in tower.modules() if isinstance(module, nn.ModuleList))


def towers_step(way, inputs, dropout=0.0, *, checkpoints=False):
    torch.manual_seed(0)
    towers = copy.deepcopy(vit_and_bert(dropout))
    way, is_compiled, parts = way.partition(", compiled")
    for tower in towers.values() if is_compiled or way == BY_HAND else ():
        for part in layers_of(tower) if parts == " layers" else [tower]:
            part.compile()
    for tower in towers.values() if checkpoints else ():
        tower.gradient_checkpointing_enable()
    is_ours = way not in ("loop", BY_HAND)
    branches = is_ours and ParallelBranches(towers, static=way == "static=True")
    streams = [torch.cuda.Stream() for _ in towers]

    def on_streams(pixels, text):
        caller, outputs = torch.cuda.current_stream(), []
        for stream in streams:
            stream.wait_stream(caller)
        calls = partial(towers["image"], pixels), partial(towers["text"], **text)
        for stream, call in zip(streams, calls, strict=True):
            with torch.cuda.stream(stream):
                outputs.append(call())
        for stream in streams:
            caller.wait_stream(stream)
        return outputs

    def loss_of(pixels, text):
        if branches:
            outputs = branches(Each({"image": pixels, "text": Args(**text)})).values()
        elif way == BY_HAND:
            outputs = on_streams(pixels, text)
        else:
            outputs = towers["image"](pixels), towers["text"](**text)
        images, texts = (normalize(output.pooler_output) for output in outputs)
        return cross_entropy(10 * images @ texts.T, torch.arange(len(images), device=GPU))

    return training(towers.parameters(), loss_of, way, *inputs)


def compare(name, ways, batch, least, **options):
    inputs = torch.randn(batch, 3, 224, 224, device=GPU), tokens(batch, 77)
    vit_and_bert(options.get("dropout", 0.0))  # So that no contender's memory has the originals.
    contenders = [Contender(way, partial(towers_step, way, inputs, **options)) for way in ways]
    results = measure(contenders, GPU, **TIMING)
    loop, bars = results["loop"], []
    by_hand = results.get(BY_HAND)
    for way in filter(results.get, ("static=True", "CapturedStep")):
        bars.append(Bar(f"{name}: {way}, speed", loop.median / results[way].median, least))
        against, base, most = (
            ("that by hand", by_hand, 1.2) if by_hand else ("the loop's", loop, 1.5)
        )
        memory = results[way].reserved / base.reserved
        bars.append(Bar(f"{name}: {way}, memory against {against}", memory, most, at_most=True))
    if by_hand:
        time = results["CapturedStep, compiled"].median / by_hand.median
        bars.append(Bar(f"{name}: compiled, time against that by hand", time, 1.03, at_most=True))
        steps = results["CapturedStep"].warm_up / loop.median
        bars.append(Bar(f"{name}: the first 18 steps, in the loop's", steps, 100, True, unit=""))
    return table(results), bars


def distillation(name):
    teachers = [bert(num_hidden_layers=24, **LARGE).eval().requires_grad_(False) for _ in range(2)]
    student, text = bert(num_hidden_layers=6), tokens(32, 128)

    def build(with_hidden_states):
        models = ParallelBranches(copy.deepcopy([student, *teachers]))

        def loss_of(text):
            ours, *theirs = models(**text, output_hidden_states=with_hidden_states)
            hidden = ours.hidden_states[-1] if with_hidden_states else ours.last_hidden_state
            return sum(mse_loss(hidden, x.last_hidden_state[..., :768]) for x in theirs)

        return training(models[0].parameters(), loss_of, "CapturedStep", text)

    ways = {"without hidden states": False, "with hidden states": True}
    results = measure([Contender(way, partial(build, ways[way])) for way in ways], GPU, **TIMING)
    without, with_them = (results[way].median for way in ways)
    return table(results), [Bar(f"{name}: time with hidden states", with_them / without, 1.1, True)]


def serving(name):
    models, log = [bert().eval() for _ in range(4)], io.StringIO()
    branches = ParallelBranches([Counted(model, log) for model in models])
    step = CapturedStep(lambda text: [output.pooler_output for output in branches(**text)])
    sizes, requests = (4, 16, 64), random.Random(0).choices(range(1, 65), k=100)

    def serve(text):
        count = len(text["input_ids"])
        extra = next(size for size in sizes if size >= count) - count
        padded = {key: torch.cat([x, x[:1].expand(extra, -1)]) for key, x in text.items()}
        return [output[:count] for output in step(padded)]

    def loop(text):
        return [model(**text).pooler_output for model in models]

    with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
        for size in sizes * 6:
            serve(tokens(size, 77))
        step.stop_recording()
        before, texts = log.tell(), [tokens(count, 77) for count in requests]
        torch.testing.assert_close(serve(texts[0]), loop(texts[0]), rtol=0, atol=0.1)
        times = torch.tensor([[timed(partial(f, x), GPU, 1) for f in (loop, serve)] for x in texts])
    rows = [
        [way, f"{1e3 * column.median():.1f}", f"{1e3 * column.max():.1f}"]
        for way, column in zip(("loop", "CapturedStep"), times.T, strict=True)
    ]
    slowest = float((times[:, 1] / times[:, 0]).max())
    return markdown(["", "median ms", "slowest ms"], rows), [
        Bar(f"{name}: the worst request's time against the loop", slowest, 2, at_most=True),
        Bar(f"{name}: requests that ran eagerly", (log.tell() - before) // 4, 0, True, unit=""),
    ]


WHOLE_STEP = ["loop", "CapturedStep"]
ALL_WAYS = [*WHOLE_STEP, "static=True", "loop, compiled", BY_HAND, "CapturedStep, compiled"]
MORE_WAYS = ["static=True, compiled", "CapturedStep, compiled layers"]
WORKLOADS = {
    "batch-32": partial(compare, ways=ALL_WAYS + MORE_WAYS, batch=32, least=0.97),
    "batch-128": partial(compare, ways=ALL_WAYS, batch=128, least=0.97),
    "checkpointing": partial(compare, ways=WHOLE_STEP, batch=32, least=2, checkpoints=True),
    "checkpointing-dropout": partial(
        compare, ways=WHOLE_STEP, batch=32, least=2, checkpoints=True, dropout=0.1
    ),
    "distillation": distillation,
    "serving": serving,
}


def main():
    _, chosen, _ = begin("full_size", "Full-size models", [*WORKLOADS], [], "nothing")
    warnings.filterwarnings("default", ".*fill the GPU", FallbackWarning)
    print_sections(chosen, lambda name: WORKLOADS[name](name))


if __name__ == "__main__":
    main()
