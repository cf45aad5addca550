"""Watch a model's real calls: to tape them, to verify a tape, or to prepare a capture."""

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...core import internals, trees
from ...core.dispatch.ops import HostWait
from ...core.dispatch.tracer import on_this_thread, traced_by
from ...core.each import Call
from ...core.placement import CPU
from ...core.reasons import Cause, Unreplayable
from ...core.runtime.generators import generator_states, why_draws_differ
from ...core.state.backup import Backup
from ...replay.fuse.numbers import numbers_of, with_numbers
from ...replay.fuse.recorder import Recorder
from ...replay.fuse.recurrent import has_recurrent_layers
from ...replay.fuse.taping import Groups, TapedCall, Taping
from ...replay.guards import keys
from ...replay.results import sign_result
from ...replay.step.gradients import set_aside
from ...replay.trace.observer import Capture, Observer
from ...replay.trace.signature import Trace
from ..learner import Job, Learner, Outcome
from ..rehearsal import undone
from .model_cache import trained_by
from .model_call import ExecMode, ModelCall


class WarmUp:
    """Runs models eagerly, and notes in their records what each one's ``ExecMode`` asks for."""

    def __init__(self) -> None:
        self._groups: Groups = weakref.WeakValueDictionary()

    def run(self, model: ModelCall, job: Job, call: Call) -> Outcome:
        """Run one real step of a model, and count it if nothing stands against recording it."""
        outcome = self._watch(model, job, partial(model.learner.run, job, call))
        counts = model.learner.plain_calls
        is_clean = model.known is not None and model.known.calls and not model.fallback_reason
        counts[job] = counts[job] + 1 if is_clean else 0
        return outcome

    def rehearse(self, model: ModelCall, backup: Backup, job: Job, call: Call) -> None:
        """Watch a step as ``run`` does, and then undo it."""
        learner = model.learner
        with undone(learner) as writes, backup.watching():
            self._watch(model, job, lambda compute: (compute or learner.compute)(job, call))
        model.has_written = bool(writes)

    def _watch(self, model: ModelCall, job: Job, run: Callable[[Any], Outcome]) -> Outcome:
        record, mode = model.known, model.exec_mode
        compute: Any = None
        if mode in (ExecMode.TAPED, ExecMode.VERIFIED):
            compute = self._tape
        elif mode is ExecMode.OBSERVED:
            compute = self._observe
        watched = compute and (lambda job, call: _on_copies(model, compute, job, call))
        if mode is ExecMode.READS_TRACED:
            watched = partial(_trace_reads, model)
        # Static modules inside learn on this call how to run eagerly, as they will when taped.
        is_first = mode is ExecMode.WAITING and record is not None and not record.calls
        # Autograd's own thread would keep a second workspace of cuBLAS, for the warm-up alone.
        here = torch.autograd.set_multithreading_enabled
        with keys.eagerly() if is_first else nullcontext(), here(False):
            outcome = run(watched)
        if (fallback := model.fallback_reason) and mode is ExecMode.VERIFIED:
            model.group.broken = fallback  # The others are taken to run the same code.
        if record is not None:
            model.model_cache.after_call(record)
        return outcome

    def _tape(self, model: ModelCall, job: Job, call: Call, inputs: list[Tensor]) -> Outcome:
        learner, record, earlier = model.learner, model.record, None
        assert learner.device is not None
        if (group := record.fusion_group) is not None:
            tape = with_numbers(group.tape, [record.numbers])[0]
            earlier = TapedCall(group, tape, record.externals)
        trained = trained_by(learner) if job is Job.TRAIN else []
        taping = Taping(learner.device, inputs, record.guards.tensors, earlier)
        is_on_cpu = learner.device.type == "cpu"  # A GPU's observer knows better what is read back.
        watching = taping.watching(
            taping.on_op,
            sees_reads=is_on_cpu and earlier is not None,
            unrolls=has_recurrent_layers(record.guards.modules),
            sees_compiled_code=True,
        )
        with set_aside(trained):
            with watching, record.guards.watching(call):
                outcome = learner.compute(job, call)
            gradients = [parameter.grad for parameter in trained]
        fallback = taping.read_back if is_on_cpu else None
        fallback = fallback or (Cause.REGISTERS_HOOK() if taping.registers_hook else None)
        if job is Job.TRAIN:
            _note_reads(model, taping)
            if set(map(id, taping.graded_externals())) - set(map(id, trained)):
                fallback = fallback or Cause.STRAY_GRADIENT()
        try:
            taped = taping.finish(self._groups, outcome, gradients, trained=trained)
        except Unreplayable as error:
            model.model_cache.block(record, error.fallback_reason)
            return outcome

        if fallback is not None:
            model.model_cache.block(record, fallback)
        elif earlier and taping.change:
            earlier.group.broken = taping.change
        if earlier is None:
            tape, record.fusion_group = taped.tape, taped.group
            record.externals, record.numbers = taped.externals, numbers_of(tape)
            externals = zip(tape.externals, taped.externals, strict=True)
            record.written = [tensor for view, tensor in externals if view.buffer in tape.written]
            pairs = zip(trained, gradients, strict=True)
            record.graded = frozenset(id(p) for p, gradient in pairs if gradient is not None)
        return outcome

    def _observe(self, model: ModelCall, job: Job, call: Call, inputs: list[Tensor]) -> Outcome:
        record, devices = model.record, [model.learner.device]
        start = generator_states(devices)
        with record.guards.watching(call):
            outcome, trace = observe_call(model.learner, job, call, inputs)
        earlier, record.draws = record.draws, (start, generator_states(devices))
        if trace.fallback_reasons:
            model.model_cache.block(record, trace.fallback_reasons[0])
        elif record.trace is not None and (difference := trace.difference_from(record.trace)):
            model.model_cache.stop(difference)
        elif _needs_host(trace) or record.guards.has_cpu_tensors:
            model.model_cache.set_apart(job, record)
        elif earlier and (reason := why_draws_differ(earlier, record.draws, draws=trace.draws)):
            model.model_cache.block(record, reason)
        else:
            record.trace = trace
            record.observations += 1
        return outcome


def _needs_host(trace: Trace) -> bool:
    """Tell whether the call needs the CPU. An ``if`` on a tensor may be skipped in a capture."""
    are_truths = bool(trace.reads) and all(read.wait is HostWait.TRUTH for read in trace.reads)
    return trace.uses_host and (trace.has_varying_data or bool(trace.escapes) or not are_truths)


def _trace_reads(model: ModelCall, job: Job, call: Call) -> Outcome:
    recorder = Recorder(model.learner.device or CPU, [], [])
    with traced_by(recorder.on_op):
        outcome = model.learner.compute(job, call)
    _note_reads(model, recorder)
    return outcome


def _note_reads(model: ModelCall, recorder: Recorder) -> None:
    model.model_cache.reads = [t for t in recorder.externals if isinstance(t, nn.Parameter)]


def observe_call(
    learner: Learner, job: Job, call: Call, inputs: list[Tensor], capture: Capture | None = None
) -> tuple[Outcome, Trace]:
    """Run a model's step under an observer, eagerly or in a capture, and return its trace too."""
    observer = Observer(inputs, capture)
    observer.branch = learner.name
    observer.trace.devices.update(filter(None, [learner.device]))
    with internals.no_stream_mismatch_warning(), observer.watching():
        outcome = learner.compute(job, call)
    sign_result(observer, outcome)
    return outcome, observer.trace


def _on_copies(model: ModelCall, compute: Callable[..., Outcome], job: Job, call: Call) -> Outcome:
    """Run ``compute`` on dense copies of the arguments, as the fast path will."""
    tensors = trees.tensors_in(call)
    copies = keys.clones_of(tensors)
    versions = [0 if copy.is_inference() else internals.version(copy) for copy in copies]
    arguments = trees.Substitution(call, dict(zip(map(id, tensors), copies, strict=True)))
    with on_this_thread():
        outcome = compute(model, job, arguments.tree, copies)
    if arguments.write_back():
        model.model_cache.block(model.record, Cause.CHANGES_ARGUMENTS())
    group = model.record.fusion_group
    for index, (tensor, copy) in enumerate(zip(tensors, copies, strict=True)):
        is_taped = group is not None and group.tape.inputs[index].buffer in group.tape.written
        if is_taped or (not copy.is_inference() and internals.version(copy) != versions[index]):
            tensor.copy_(copy.detach())
            model.model_cache.block(model.record, Cause.WRITES_ARGUMENT())
    return outcome
