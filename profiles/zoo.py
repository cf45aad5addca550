"""Which public architectures replay, with the loop's results. Run `python -m profiles.zoo`."""

import argparse
import copy
import faulthandler
import io
import multiprocessing
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue

import torch
from torch import nn

from branchpar import Args, CapturedStep, Each, FallbackWarning, ParallelBranches, ParallelTrainer

from .architectures import LISTED, OTHERS
from .harness import Bar, markdown, print_bars, print_heading

STEPS = 20
LAST = 5  # None of these last steps may run Python.
# The relative errors allowed in a loss, and in the whole change of the weights.
ERRORS = {torch.float32: (1e-3, 0.05), torch.float64: (1e-10, 1e-9)}
SGD = partial(torch.optim.SGD, lr=1e-3, momentum=0.9)


class Counted(nn.Module):
    """Writes to a file whenever the model's Python code runs. A counter would prevent replay."""

    def __init__(self, model, log):
        super().__init__()
        self.model, self.log = model, log

    def forward(self, **batch):
        self.log.write(".")
        return self.model(**batch)


def loss_of(output):
    if getattr(output, "loss", None) is not None:
        return output.loss
    first = output if isinstance(output, torch.Tensor) else output[0]
    hidden = getattr(output, "hidden_states", None) or ()
    return sum((tensor - 1).pow(2).mean() for tensor in (first, *hidden[:2]))


def train(forward, optimizer, batch):
    optimizer.zero_grad()
    loss = loss_of(forward(**batch))
    loss.backward()
    optimizer.step()
    return loss.detach()[None]


def loop(models):
    steps = [partial(train, model, SGD(model.parameters())) for model in models]
    return lambda batch: torch.cat([step(batch) for step in steps])


def static(models):
    branches = ParallelBranches(models, static=True)
    return partial(train, lambda **batch: branches(**batch)[0], SGD(branches.parameters()))


def captured(models):
    optimizer = SGD(models[0].parameters())
    return CapturedStep(partial(train, models[0], optimizer), optimizer)


def trainer(models):
    optimizers = [SGD(model.parameters()) for model in models]
    return ParallelTrainer(
        models, optimizers, lambda model, batch: loss_of(model(**batch)), static=True
    ).step


# With how many models each is tried.
FRONT_ENDS = {
    "`static=True`": (static, 1),
    "`CapturedStep`": (captured, 1),
    "trainer": (trainer, 2),
}


def weights_of(models):
    return torch.cat([p.detach().flatten().cpu() for model in models for p in model.parameters()])


def run(build, originals, batches, device, features):
    """Return the losses, the change of the weights, and how many of the last steps ran Python."""
    log, losses, in_python = io.StringIO(), [], 0
    copies = [switch_on(features, copy.deepcopy(model)) for model in originals]
    models = [Counted(model.to(device), log) for model in copies]
    start, step = weights_of(models), build(models)
    for number, batch in enumerate(batches):
        torch.manual_seed(number)
        before = log.tell()
        losses.append(step(batch).cpu())
        in_python += log.tell() > before and number >= STEPS - LAST
    return torch.stack(losses), weights_of(models) - start, in_python


def verdict(found, expected):
    (losses, update, in_python), (right_losses, right_update, _) = found, expected
    loss_error, update_error = ERRORS[right_update.dtype]
    is_right = torch.allclose(losses, right_losses, rtol=loss_error, atol=0)
    if not (is_right and (update - right_update).norm() <= update_error * right_update.norm()):
        return "WRONG"
    return "eager" if in_python else "replays"


def placed(value, device, dtype):
    if not isinstance(value, torch.Tensor):
        return value
    return value.to(device, dtype if value.is_floating_point() else None)


def switch_on(features, model):
    """Compile a model, or turn on some features of transformers where it has them."""
    for module in model.modules() if "hidden-states" in features else ():
        if hasattr(getattr(module, "config", None), "output_hidden_states"):
            module.config.output_hidden_states = True
    if "checkpointing" in features and getattr(model, "supports_gradient_checkpointing", False):
        model.gradient_checkpointing_enable()
    if "compiling" in features:
        model.compile()
    return model


def examine(name, device, features=()):
    """Training can magnify rounding. In float64 that goes away, and a fault does not."""
    row = examine_in(torch.float32, name, device, features)
    if "WRONG" in row:
        row = examine_in(torch.float64, name, device, features)
        row[-1] = f"Judged in float64, since float32 drifts past the tolerance. {row[-1]}".strip()
    return row


def examine_in(dtype, name, device, features):
    """Return a row of the table: a verdict for each front end, and the first reason given."""
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic = False, True
    torch.set_num_threads(1)
    torch.manual_seed(0)
    torch.compiler.reset()
    make = (LISTED | OTHERS)[name]
    (first, draw), (second, _) = make(), make()
    originals = [first.train().to(dtype), second.train().to(dtype)]
    batches = [
        {key: placed(value, device, dtype) for key, value in draw().items()} for _ in range(STEPS)
    ]
    expected = {count: run(loop, originals[:count], batches, device, features) for count in (1, 2)}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", FallbackWarning)
        verdicts = [
            verdict(run(build, originals[:count], batches, device, features), expected[count])
            for build, count in FRONT_ENDS.values()
        ]
    reasons = [str(warning.message).partition("eagerly: ")[2] for warning in caught]
    return [name, *verdicts, next(iter(reasons), "")]


def pair_step(names, devices, dtype, is_captured):
    """Return two architectures on two devices, their step, and their batches."""
    torch.manual_seed(0)
    made, log = [(LISTED | OTHERS)[name]() for name in names], io.StringIO()
    pairs = zip(made, devices, strict=True)
    models = [Counted(m.train().to(d, dtype), log) for (m, _), d in pairs]
    optimizer, branches = SGD(nn.ModuleList(models).parameters()), ParallelBranches(models)

    def step(*batches):
        optimizer.zero_grad()
        if is_captured:
            outputs = branches(Each([Args(**batch) for batch in batches]))
        else:
            rows = zip(models, batches, devices, strict=True)
            outputs = [m(**{k: placed(v, d, dtype) for k, v in b.items()}) for m, b, d in rows]
        losses = torch.stack([loss_of(output).to(devices[0]) for output in outputs])
        losses.sum().backward()
        optimizer.step()
        return losses.detach()

    return models, CapturedStep(step, optimizer) if is_captured else step, made, log


def run_pair(names, dtype, is_captured):
    """Return the same as ``run``."""
    devices = torch.device("cuda:0"), torch.device("cuda:1")
    models, step, made, log = pair_step(names, devices, dtype, is_captured)
    start, losses, in_python = weights_of(models), [], 0
    for number in range(STEPS):
        torch.manual_seed(number)
        torch.cuda.default_generators[1].manual_seed(number + STEPS)
        batches = [{k: placed(v, devices[0], dtype) for k, v in draw().items()} for _, draw in made]
        before = log.tell()
        losses.append(step(*batches).cpu())
        in_python += log.tell() > before and number >= STEPS - LAST
    return torch.stack(losses), weights_of(models) - start, in_python


def examine_pair(names, device):
    """Return a row with the verdict on two architectures in one ``CapturedStep``."""
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic = False, True
    torch.set_num_threads(1)
    for dtype in ERRORS:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", FallbackWarning)
            found = verdict(run_pair(names, dtype, True), run_pair(names, dtype, False))
        if found != "WRONG":
            break
    notes = ["Judged in float64."] * (dtype is torch.float64)
    notes += [str(warning.message).partition("eagerly: ")[2] for warning in caught[:1]]
    return [" and ".join(names), found, " ".join(notes)]


def examine_on(workers, examine, device, name):
    """A process that fails is replaced, since an error on the GPU would spoil later runs."""
    worker = workers.get()
    row = worker.submit(examine, name, device)
    if error := row.exception():
        traceback.print_exception(error)
        worker.shutdown()
    workers.put(new_worker() if error else worker)
    if not error:
        return row.result()
    if examine is examine_pair:
        return [" and ".join(name), "WRONG", type(error).__name__]
    return [name, *["WRONG"] * len(FRONT_ENDS), type(error).__name__]


def new_worker():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), faulthandler.enable)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="architectures; by default all")
    parser.add_argument("--jobs", type=int, default=4, help="processes that share the GPU")
    parser.add_argument("--pairs", action="store_true", help="two at a time, on two devices")
    features = "checkpointing", "hidden-states", "compiling"
    parser.add_argument("--switch-on", nargs="+", default=(), choices=features)
    options, device = parser.parse_args(), torch.device("cuda:0")
    everything = LISTED | OTHERS
    have_features = [name for name in everything if "hugging" in repr(everything[name])]
    is_general = set(options.switch_on) <= {"compiling"}
    names = options.names or (list(everything) if is_general else have_features)
    print_heading("zoo", "Public architectures", device, 1 + options.pairs)
    work = list(zip(names[::2], [*names[1::2], names[0]], strict=False)) if options.pairs else names
    workers = SimpleQueue()
    how = examine_pair if options.pairs else partial(examine, features=options.switch_on)
    for _ in range(options.jobs):
        workers.put(new_worker())
    with ThreadPoolExecutor(options.jobs) as threads:
        rows = list(threads.map(partial(examine_on, workers, how, device), work))
    if options.pairs:
        print(f"\n{markdown(['cuda:0 and cuda:1', '`CapturedStep`', 'note'], rows)}")

    bars = []
    for title, group in {"Listed": LISTED, "Others": OTHERS}.items():
        if own := [row for row in rows if row[0] in group]:
            print(f"\n## {title}\n\n{markdown(['', *FRONT_ENDS, 'note'], own)}")
            count = sum(set(row[1:-1]) == {"replays"} for row in own)
            what = f"{title}: replay in all three, of {len(own)}"
            bars.append(Bar(what, count, round(len(own) * 24 / 26), unit=""))
    wrong = sum("WRONG" in row for row in rows)
    print_bars([*bars, Bar("Wrong", wrong, 0, at_most=True, unit="")])


if __name__ == "__main__":
    main()
