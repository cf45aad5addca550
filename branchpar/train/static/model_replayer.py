"""Guard, tape for fusion, observe and capture one model of a static trainer."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from ...core import internals, objects, trees
from ...core.cache import BoundedCache
from ...core.dispatch.ops import HostWait
from ...core.dispatch.tracer import traced_by
from ...core.each import Call
from ...core.placement import CPU
from ...core.reasons import Cause, FallbackReason, Unreplayable
from ...replay.cache import Action, Entry
from ...replay.fuse.numbers import numbers_of, with_numbers
from ...replay.fuse.recorder import Recorder
from ...replay.fuse.recurrent import has_recurrent_layers
from ...replay.fuse.taping import FusionGroup, Groups, TapedCall, Taping
from ...replay.graphs.recording import NeedsHost, Recording
from ...replay.graphs.workspace import Workspaces
from ...replay.guards.cache import MOST_MISSES, GuardsCache
from ...replay.guards.guards import Guards
from ...replay.life_cycle import Request
from ...replay.optim.update import parameters_of
from ...replay.paths import Paths
from ...replay.replayer import Replayer, asks_about_capture
from ...replay.results import sign_result
from ...replay.step.gradients import guard_leaves, set_aside
from ...replay.trace.observer import Observer
from ...replay.trace.signature import Trace
from ..learner import Job, Learner, Outcome
from .separate import SeparateStep

_MOST_RECORDS = 32
_ATTENTION = nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention


@dataclass
class ModelRecord(Entry[Paths]):
    """The cache entry for one model and one kind of call, with what fusing the model needs.

    Attributes:
        is_steady: Whether its latest eager call has left the guards holding.
        externals: The weights and other outside tensors that this model gives its group's tape.
        written: The externals that the call writes to.
        graded: The ids of the parameters that get a gradient.
        numbers: This model's values of the scalars that may differ in a group, as dropout rates.
    """

    is_steady: bool = False
    fusion_group: FusionGroup | None = None
    externals: list[Tensor] = field(default_factory=list)
    written: list[Tensor] = field(default_factory=list)
    graded: frozenset[int] = frozenset()
    numbers: tuple[float, ...] = ()


@dataclass
class _CapturedPart:
    """One model's trace and outputs from the trainer's shared graph. A call returns the outputs."""

    trace: Trace
    outcomes: list[Outcome]

    def is_ready(self) -> bool:
        return False

    def check_against(self, held: "_CapturedPart") -> None:
        """Do nothing, since the model's trace already includes its backward."""

    def __call__(self, call: Call, tensors: list[Tensor]) -> Outcome:
        return self.outcomes.pop()


class ModelReplayer(Replayer):
    """Guards, observes and captures one model's forward and backward.

    The trainer decides which to do, since its models share a graph. Call ``select`` first.

    Attributes:
        may_record: Whether CUDA graphs are switched on.
        separate: By job, a replayer outside the shared graph, for calls that need the host.
        reads: The parameters that its training was seen to use.
    """

    guards: Guards
    known: ModelRecord

    def __init__(self, learner: Learner, workspaces: Workspaces, groups: Groups) -> None:
        super().__init__(lambda *args, **kwargs: learner.compute(self._job, (args, kwargs)))
        self.learner, self.workspaces, self._groups = learner, workspaces, groups
        self.may_record, self.is_stopped = not self.is_stopped, False  # It may still be fused.
        self.separate: dict[Job, SeparateStep] = {}
        self.reads: list[Tensor] | None = None
        self._records: BoundedCache[ModelRecord] = BoundedCache(_MOST_RECORDS)
        self.guards_cache = GuardsCache(self._records.drop, retry=MOST_MISSES)
        self._parameters: list[Tensor] = []
        self._shared: Recording | None = None
        if learner.needs_closure:
            self.stop([Cause.LINE_SEARCH(type(learner.optimizer).__name__)])

    # Finding what is known

    @property
    def roots(self) -> list[Any]:
        return [*self.learner.modules, self.learner.loss]

    def build_guards(self) -> Guards:
        guards = Guards([(None, root) for root in self.roots], self.guards_cache.reads)
        for parameter in self._parameters:
            guards.watch_tensor(parameter)
        if any(internals.gradient_hooks(guard_leaves(guards))):  # Taping hides `.grad` from it.
            guards.fallback_reasons.append(Cause.PARAMETER_HOOK())
        return guards

    def select(self, job: Job, kind: Hashable) -> ModelRecord | None:
        """Select the job and kind of the next call. Return its record, or None if unguarded."""
        self._job, parameters = job, parameters_of(self.learner.optimizer)
        if job in self.separate or self.is_stopped:
            return None
        if list(map(id, parameters)) != list(map(id, self._parameters)):
            self._parameters = parameters
            self.forget_guards()
        if (guards := self.guards_cache.find(self.build_guards)) is None:
            return None
        self.guards, self._key = guards, (guards, (job, kind))
        self.known = self._records.get_or_make(self._key, ModelRecord)
        self.known.fusion.is_fusing = False  # Branches inside a model stay unfused.
        return self.known

    @property
    def why_unguarded(self) -> FallbackReason:
        latest = (why for guards in self.guards_cache.kept[:1] for why in guards.fallback_reasons)
        reasons = self.fallback_reasons if self.is_stopped else list(latest)
        return next(iter(reasons), self.guards_cache.restless) or Cause.UNSETTLED()

    def _request(self, call: Call) -> Request[Call, Paths]:
        tensors = trees.tensors_in(call)
        return Request(call, tensors, self.guards, self._key, self.known, Action.OBSERVE)

    def keep(self, key: Hashable, recording: Paths) -> None:
        self.known.recording = recording

    def block(self, key: Hashable, fallback_reasons: list[FallbackReason]) -> None:
        self.known.fallback_reasons = tuple(fallback_reasons)
        if any(reason.lasting for reason in fallback_reasons):
            self.stop(fallback_reasons)
        elif self.guards.holds():  # A change to what it has used may lift the block.
            self.guards.extend()

    def refuse(self, reason: FallbackReason) -> None:
        """Run the selected kind of call eagerly from now on, or all if the reason is lasting."""
        self.block(self._key, [reason])

    def set_apart(self) -> None:
        """Take the selected job out of the shared graph, and replay it with a ``SeparateStep``."""
        if (job := self._job) not in self.separate:
            modules = self.guards.modules
            self.separate[job] = SeparateStep(self.learner, job, modules, self.workspaces)

    @contextmanager
    def moving(self) -> Iterator[None]:
        """Keep guards and fusion groups valid while the weights move. Traces are dropped."""
        self.guards_cache.drop_obsolete()
        for record in self._records.values():  # A trace has the weights' addresses in it.
            record.trace, record.recording, record.observations = None, None, 0
        yield
        for guards in self.guards_cache.kept:
            guards.follow_tensors()

    # Eager calls

    def passes(self, request: Request[Call, Paths], reasons: Sequence[FallbackReason]) -> bool:
        known, modules = self.known, len(self.guards.modules)
        if known.writes_inputs:
            reasons = [*reasons, Cause.WRITES_ARGUMENT()]
        has_passed = super().passes(request, reasons)
        known.is_steady = self.guards.holds()
        if len(self.guards.modules) > modules:  # Newly found modules may change the tape.
            known.fusion_group = None
        known.is_proven &= known.fusion_group is not None
        return has_passed

    def run_unwatched(self, call: Call) -> Outcome:
        outcome = self.run_plainly(call)
        self.passes(self._request(call), ())
        return outcome

    def trace_reads(self, call: Call) -> Outcome:
        """Run the call eagerly, and store in ``reads`` the parameters that it uses."""
        recorder = Recorder(self.learner.device or CPU, [], [])
        with traced_by(recorder.on_op):
            outcome = self.run_plainly(call)
        self.reads = [t for t in recorder.externals if isinstance(t, nn.Parameter)]
        return outcome

    def tape(self, call: Call) -> Outcome:
        """Tape an eager call, to put the model into a fusion group or to verify its group."""
        known, device, earlier = self.known, self.learner.device, None
        assert device is not None
        if (group := known.fusion_group) is not None:
            tape = with_numbers(group.tape, [known.numbers])[0]
            earlier = TapedCall(group, tape, known.externals)
        trained = trained_by(self.learner) if self._job is Job.TRAIN else []
        is_on_cpu = device.type == "cpu"  # A GPU's observer knows better what is read back.
        # Under the function mode that sees reads, these layers would give other results.
        has_fast_path = any(
            isinstance(m, _ATTENTION) and not m.training for m in self.guards.modules
        )
        taping: Any = None
        gradients: list[Tensor | None] = []

        def watch(call: Call, inputs: list[Tensor]) -> tuple[Outcome, Trace]:
            nonlocal taping
            taping = Taping(device, inputs, self.guards.tensors, earlier)
            versions = list(map(objects.writes_to, inputs))
            watching = taping.watching(
                taping.on_op,
                sees_reads=is_on_cpu and (earlier is not None or not has_fast_path),
                unrolls=has_recurrent_layers(self.guards.modules),
            )
            with set_aside(trained):
                with watching:
                    outcome = self.run_plainly(call)
                gradients.extend(parameter.grad for parameter in trained)
            written = {
                index
                for index, (x, view) in enumerate(zip(inputs, taping.tape.inputs, strict=True))
                if view.buffer in taping.tape.written or objects.writes_to(x) != versions[index]
            }
            return outcome, Trace(written_inputs=written)

        outcome, trace = self.run_on_copies(request := self._request(call), watch)
        reasons = [taping.read_back] * bool(is_on_cpu and taping.read_back)
        if self._job is Job.TRAIN:
            self.reads = [t for t in taping.externals if isinstance(t, nn.Parameter)]
            if set(map(id, taping.graded_externals())) - set(map(id, trained)):
                reasons.append(Cause.STRAY_GRADIENT())
        try:
            taped = taping.finish(self._groups, outcome, gradients, trained=trained)
        except Unreplayable as error:
            reasons.insert(0, error.fallback_reason)
        else:
            if earlier is None:
                self._join(taped, trained, gradients)
            elif taping.change and not reasons:
                earlier.group.broken = taping.change
        self.passes(request, trace.fallback_reasons + reasons)
        return outcome

    def _join(
        self, taped: TapedCall, trained: list[Tensor], gradients: list[Tensor | None]
    ) -> None:
        known, tape = self.known, taped.tape
        known.fusion_group, known.externals = taped.group, taped.externals
        known.numbers = numbers_of(tape)
        externals = zip(tape.externals, taped.externals, strict=True)
        known.written = [tensor for view, tensor in externals if view.buffer in tape.written]
        pairs = zip(trained, gradients, strict=True)
        known.graded = frozenset(id(p) for p, gradient in pairs if gradient is not None)

    def observe_for_capture(self, call: Call) -> Outcome:
        """Run the call eagerly, and check whether it could be part of the trainer's graph."""
        outcome, trace = self.observe(self._request(call)), self.known.trace
        is_usable = not self.known.fallback_reasons and not self.is_stopped
        if trace and is_usable and (_needs_host(trace) or self.guards.has_cpu_tensors):
            self.set_apart()
        return outcome

    def trace(self, call: Call, inputs: list[Tensor]) -> tuple[Outcome, Trace]:
        observer = Observer(inputs, self._shared, has_backward=True)
        observer.branch = self.learner.name
        observer.trace.devices.update(filter(None, [self.learner.device]))
        with internals.no_stream_mismatch_warning(), observer.watching():
            outcome = self.run_plainly(call)
        sign_result(observer, outcome)
        return outcome, observer.trace

    # Capturing

    def capture_into(self, shared: Recording, call: Call) -> tuple[Outcome, bool]:
        """Capture the call into ``shared``. Return its outputs, and whether the graph may run.

        It may not if a second capture must first confirm that the code repeats under capture.
        """
        self._shared, request = shared, self._request(call)
        try:
            part = self.capture_and_check(request)
        finally:
            self._shared = None
        paths = self.known.recording
        is_confirmed = paths and any(part.trace.repeats(x.trace) for x in paths.recordings)
        # After a fallback no later call uses the capture, but it is right for this call.
        has_fallen_back = self.is_stopped or self.guards_cache.restless
        return part(call, request.tensors), bool(is_confirmed or has_fallen_back)

    def capture(self, call: Call, inputs: list[Tensor], guards: Guards, trace: Trace) -> Any:
        try:
            outcome, captured = self.trace(call, inputs)
        except Exception as error:
            cause = error.fallback_reason.cause if isinstance(error, Unreplayable) else None
            if cause is Cause.RECOMPILES or asks_about_capture(guards):  # Alone, it is tried again.
                raise NeedsHost("code that notices a capture") from None
            raise
        captured.raise_if_refused()
        if captured.uses_host and not captured.repeats(trace):
            raise NeedsHost("code that notices a capture")
        weights = parameters_of(self.learner.optimizer) if self._job is Job.TRAIN else []
        if self.known.graded != {id(weight) for weight in weights if weight.grad is not None}:
            raise Unreplayable(Cause.OTHER_GRADIENTS())
        return _CapturedPart(captured, [outcome])


def trained_by(learner: Learner) -> list[Tensor]:
    return [parameter for parameter in parameters_of(learner.optimizer) if parameter.requires_grad]


def _needs_host(trace: Trace) -> bool:
    """Tell whether a call needs host work beyond ``if``s on tensors, which a capture may skip."""
    are_truths = bool(trace.reads) and all(read.wait is HostWait.TRUTH for read in trace.reads)
    return trace.uses_host and (trace.has_varying_data or bool(trace.escapes) or not are_truths)
