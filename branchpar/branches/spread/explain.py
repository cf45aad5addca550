"""Put into words where a parallelized model's parts are, how it runs, and what would be faster."""

from collections.abc import Sequence

from torch import nn

from ...core.placement import location_of, stages_of, weights_of, words_for
from ...core.runtime.streams import can_capture
from ...core.summary import BranchSummary, Summary, plural, size_of
from ..execution.history import Pace
from ..execution.plan import Task
from ..options import Options
from ..traits import traits_of
from .notes import largest_parts, pipeline_notes, planned, totals

_BY_HAND = (
    "Each .to() in its forward runs where it is written, and waits for all earlier work on both "
    "devices. In a CUDA graph it waits only for its own tensor: use static=True without gradients, "
    "or CapturedStep around a training step."
)


def summarize(
    model: nn.Module,
    options: Options,
    state: tuple[str, Sequence[str]] | None,
    pace: Pace,
    *,
    is_placed: bool,
) -> Summary:
    """Summarise a parallelized model. ``state`` is its latest run mode and notes, if static."""
    name, weights = type(model).__name__, weights_of(model)
    if not is_placed:
        return Summary(name, "not placed yet", notes=("Its first call spreads it.",))
    devices = list(dict.fromkeys(weight.device for weight in weights))
    has_gpu = any(map(can_capture, devices))
    runs_as, reasons = state or ("warm-up" if options.static and has_gpu else "eager", ())
    rows = []
    for path, module, held in largest_parts("", model, {id(w): w.device for w in weights}):
        device, lane = location_of(held), "by data flow" if runs_as == "replay" else "in line"
        place = str(device) if device else None, lane, runs_as
        rows.append(BranchSummary(path or name, type(module).__name__, *place, *size_of(held)))
    notes = ["Its forward is replayed as a CUDA graph."] * (runs_as == "replay") + list(reasons)
    if runs_as != "replay" and len(devices) < 2:
        notes.append("Its forward runs as it is: on one device, only a CUDA graph overlaps it.")
    elif runs_as != "replay":
        notes.append("Its tensors follow its layers." if options.devices else _BY_HAND)
    if runs_as == "eager" and has_gpu and not options.static:
        notes.append(pace.advice("static=True or CapturedStep"))
    if options.chunks > 1:
        stages = stages_of(model) if options.devices else ()
        device, traits = devices[0] if devices else None, traits_of(model.modules())
        task = Task(model, name, device, traits=traits, stages=stages)
        notes += pipeline_notes(options.chunks, [task], "model")
    headline = f"{plural(len(rows), 'part')} on {words_for(devices)}"
    return Summary(
        name,
        headline,
        tuple(rows),
        totals(planned(model, options.devices), options),
        tuple(notes),
        "part",
    )
