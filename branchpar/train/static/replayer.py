"""Run a static trainer's calls: warm its models up, and then replay a plan of the step."""

import weakref
from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core import trees
from ...core.each import Call
from ...core.reasons import Cause, Unreplayable
from ...core.runtime.streams import can_capture
from ...core.state.backup import Backup
from ...replay.cache import FEW_KINDS, MOST_RECORDINGS, Action, Entry, RecordingCache
from ...replay.fuse.taping import Groups
from ...replay.graphs.workspace import Workspaces
from ...replay.guards import keys
from ...replay.life_cycle import LifeCycle, Request, refuse_global_hooks
from ..eager import EagerTrainer
from ..learner import Job, Learner
from ..results import Results
from ..sweep.feed import Feed
from .assembly import build_step_plan
from .model_call import ExecMode, ModelCall, model_calls_of
from .model_replayer import ModelReplayer
from .policy import assign_modes, may_be_rehearsed
from .separate import SeparateStep
from .status import RunStatus, TrainerStatus, statuses_of
from .step_plan import StepPlan

# A fused call saves nearly all of a plain one, so a call that keeps coming pays for a warm-up soon.
_EARNED, _OFTEN = 0.4, 16
_MOST_REHEARSALS = 8
_RETRY_FACTOR = 4  # Models that keep changing are retried when the calls have grown this much.
_FEW_MODELS = 4  # Their warm-up is short, and lets describe name how they differ.
_SETTLED = (ExecMode.EAGER, ExecMode.SOLO, ExecMode.FUSED)


class TrainerCall(NamedTuple):
    """The job, arguments and models of one step. With a feed, it may stand for several steps.

    Attributes:
        mask: The same choice of models as ``chosen``, in a form that is quick to hash.
        is_of_fit: Whether ``fit`` makes it, so that a resumed run must get the same results.
    """

    job: Job
    source: Call | Feed
    chosen: Sequence[int]
    mask: bytes
    is_of_fit: bool

    @property
    def call(self) -> Call:
        return self.source.call() if isinstance(self.source, Feed) else self.source

    @property
    def feed(self) -> Feed | None:
        return self.source if isinstance(self.source, Feed) else None


_Request = Request[TrainerCall, StepPlan]


class TrainerReplayer(LifeCycle[TrainerCall, StepPlan]):
    """Warms up, records and replays a static trainer's calls. Each recording is a ``StepPlan``.

    Each model has a ``ModelReplayer`` of its own, so that one may change or stop alone.
    """

    def __init__(self, learners: Sequence[Learner], eager: EagerTrainer) -> None:
        self._learners, self._eager = learners, eager
        self._workspaces = workspaces = Workspaces()
        groups: Groups = weakref.WeakValueDictionary()
        self._replayers = [ModelReplayer(learner, workspaces, groups) for learner in learners]
        self._may_record = self._replayers[0].may_record
        # A GPU's graphs share their memory. On the CPU each kind of call has buffers of its own.
        self.captures = self._may_record and any(can_capture(x.device) for x in learners)
        most = MOST_RECORDINGS if self.captures else FEW_KINDS
        self._caches = {job: RecordingCache[StepPlan](most) for job in Job}
        super().__init__(self._caches[Job.TRAIN])
        self._separate: dict[int, SeparateStep] = {}  # Those that have run on this call.
        self._accumulates = learners[0].recipe.accumulate > 1
        self.status = TrainerStatus(learners)
        self._are_unlike = len(set(map(_outline_of, learners))) == len(learners) > _FEW_MODELS

    def __call__(self, call: TrainerCall) -> Results:
        self.cache, self._separate = self._caches[call.job], {}
        if self._are_unlike and not self._eager.accelerators:  # A warm-up could gain nothing.
            status = RunStatus("eager", reason=Cause.ALONE())
            self.status.latest[call.job] = dict.fromkeys(call.chosen, status)
            return self._run_some(call, Results(), call.chosen)
        results: Results = self.run(call)
        if self._separate:
            self.status.about_separate(call.job, self._separate)
        return results

    def stop_recording(self) -> None:
        steps = (step for replayer in self._replayers for step in replayer.separate.values())
        for step in steps:
            step.replayer.cache.is_closed = True
        for cache in self._caches.values():
            cache.is_closed = True

    def all_caches(self) -> Iterable[RecordingCache[StepPlan]]:
        return self._caches.values()

    def look_up(self, call: TrainerCall) -> _Request:
        refuse_global_hooks()
        # A plan must not keep a feed's data alive.
        form, tensors = (weakref.ref(call.feed), []) if call.feed else keys.describe_call(call.call)
        trains = call.job is Job.TRAIN
        if trains and any([tensor.requires_grad for tensor in tensors]):
            raise Unreplayable(Cause.ARGUMENT_NEEDS_GRADIENT())
        phases = self._accumulates and trains and tuple(x.phase for x in self._learners)
        request = self.decide(call, (form, _modes(), call.mask, phases), tensors)
        if (plan := request.entry.recording) is not None and not self._may_use(plan):
            self.block(request.key, [])
            return request._replace(entry=Entry(), action=Action.PLAIN)
        if request.entry.recording is not None or request.entry.calls > _OFTEN:
            self.cache.earn(_EARNED)
        return request

    def _may_use(self, plan: StepPlan) -> bool:
        if plan.restless and self.cache.calls > _RETRY_FACTOR * plan.made_at:
            for replayer in plan.restless:
                replayer.guards_cache.misses = 0  # What kept changing may have come to rest.
            return False
        return plan.holds()

    def run_plainly(self, call: TrainerCall) -> Results:
        results = self._run_some(call, Results(), call.chosen)
        default = Cause.STOPPED if self.cache.is_closed else Cause.UNSETTLED
        reason = next(iter(self.fallback_reasons), default())
        self.status.about_all(call.job, call.chosen, reason)
        return results

    def _run_some(self, call: TrainerCall, results: Results, chosen: Iterable[int]) -> Results:
        job, chosen = call.job, list(chosen)
        separate = self._separate_steps(job, chosen)
        results.add(self._eager.run_plainly(job, call.call, chosen, separate))
        return results

    def _separate_steps(self, job: Job, chosen: Iterable[int]) -> dict[int, SeparateStep]:
        steps = {i: step for i in chosen if (step := self._replayers[i].separate.get(job))}
        self._separate |= steps
        return steps

    def replay(self, request: _Request, recording: StepPlan) -> Results:
        self.count_replay()
        self.status.latest[request.call.job], results = recording.statuses, Results()
        run_plainly = partial(self._run_some, request.call, results)
        if recording.is_fed and request.call.feed:
            recording.launch_fed(request.call.feed, results)
            self.cache.count_repeats(request.entry, results.steps - 1)
            return results
        recording.launch(_tensors_of(request), results, run_plainly)
        return run_plainly(recording.eager) if recording.eager else results

    def warm_up(self, request: _Request) -> Results:
        """Run a call before its graphs are captured, through a graphless plan if there is one."""
        plan = request.entry.recording
        request.entry.observations += request.action is Action.OBSERVE
        if plan is not None:
            return self.replay(request, plan)
        is_idle = request.action is Action.PLAIN and self.unsettled
        if self.cache.is_closed or (is_idle and not self._is_repeatable(request.call)):
            return self.run_plainly(request.call)
        return self.record(request)

    def record(self, request: _Request) -> Results:
        _, _, _, key, entry, action = request
        models = self._model_calls(request)
        before = _reasons_of(models)
        if is_repeatable := self._is_repeatable(request.call):
            models = self._rehearse(request, models)
        may_watch = action is not Action.PLAIN
        assign_modes(models, request.call.job, may_watch=may_watch, is_repeatable=is_repeatable)
        plan = None
        if all(model.exec_mode in _SETTLED for model in models):
            plan = self._build_step_plan(request, models, records=action is Action.RECORD)
        if plan is None:
            results = self._watch_models(request, models)
        else:
            plan.guard(models)
            entry.recording, plan.made_at = plan, self.cache.calls
            if action is Action.RECORD and plan.is_complete:
                self.keep(key, plan)
            results = self.replay(request, plan)
        if before != _reasons_of(models):
            self._forget_all_but(None)  # Other plans may count on those models.
        self.status.log(request.call.job)
        self.status.warn({model.learner.index: model.fallback_reason for model in models})
        return results

    def _model_calls(self, request: _Request) -> list[ModelCall]:
        call, tensors = request.call, _tensors_of(request)
        arguments = call.job, call.call, tensors, call.chosen
        return model_calls_of(self._replayers, self._eager, *arguments, _modes())

    def _is_repeatable(self, call: TrainerCall) -> bool:
        """Tell whether the results must equal those of a run resumed from a checkpoint here."""
        # To rehearse ever new shapes would take several times as long as the plain loop.
        return call.is_of_fit and (call.feed is not None or not self.cache.sees_many_kinds)

    def _rehearse(self, request: _Request, models: list[ModelCall]) -> list[ModelCall]:
        """Warm the models up on extra calls that are undone, so that the real step is fused.

        Fused models round and draw in their own way. A resumed run, which warms up anew, would
        otherwise depart from an unbroken one.
        """
        job, backups = request.call.job, list[Backup]()
        for _ in range(_MOST_REHEARSALS):
            assign_modes(models, job, may_watch=True, is_repeatable=True)
            due = [model for model in models if may_be_rehearsed(model)]
            if not due:
                for model in models:
                    model.exec_mode, model.reason = ExecMode.WAITING, None
                break
            backups.append(backup := Backup())
            backup.add(root for model in due for root in model.replayer.roots)
            work: Any = {model.learner.index: partial(model.rehearse, backup) for model in due}
            if is_safe := backup.is_whole:
                self._eager.run(work, request.call.call, job)
            # A resumed run first fills the caches that the unbroken one has. That may stay, unless
            # it went along with a write to a tensor, which has been undone.
            is_resumed = self.cache.calls == 1 and len(backups) == 1
            may_stay = is_resumed and not any(model.has_written for model in due)
            if not is_safe or (not may_stay and backup.has_changed()):
                for backup in reversed(backups):
                    backup.restore()
                for model in models:  # The call does more than tensor work, so it has to be real.
                    model.learner.plain_calls[job] = 0
            models = self._model_calls(request)
        return models

    def forget_dead_feeds(self) -> None:
        for cache in self._caches.values():
            cache.forget(lambda key: isinstance(key[1][0], weakref.ref) and key[1][0]() is None)

    def _build_step_plan(
        self, request: _Request, models: list[ModelCall], *, records: bool
    ) -> StepPlan | None:
        records &= self._may_record
        tensors = _tensors_of(request) if records else None
        for device in filter(None, {model.learner.device for model in models} if records else ()):
            if can_capture(device):
                self._workspaces[(device,)].serves_many_shapes |= self.cache.has_varied_shapes
        forget = partial(self._forget_all_but, request.key)
        job, feed = request.call.job, request.call.feed
        return build_step_plan(job, models, tensors, self._replayers, forget, feed)

    def _watch_models(self, request: _Request, models: list[ModelCall]) -> Results:
        """Run a step while some models are still being traced."""
        job, results = request.call.job, Results()
        # These go first, since what one of them shows may keep its group from being fused.
        work: dict[int, Any] = {
            model.learner.index: model.run
            for model in models
            if model.exec_mode is not ExecMode.FUSED
        }
        work |= self._separate_steps(job, work)
        if work:
            results.add(self._eager.run(work, request.call.call, job))
        rest = [model for model in models if model.exec_mode is ExecMode.FUSED]
        fused = [model for model in rest if model.group.is_fusable]
        plan = self._build_step_plan(request, fused, records=False)
        assert plan is not None
        run_plainly = partial(self._run_some, request.call, results)
        plan.launch(_tensors_of(request), results, run_plainly)
        if len(fused) < len(rest):
            run_plainly([m.learner.index for m in rest if not m.group.is_fusable])
        if fused:
            self.count_replay()
        self.status.latest[job] = statuses_of(plan.device_steps, models)
        return results

    def _forget_all_but(self, kept: Hashable) -> None:
        for cache in self._caches.values():
            cache.forget(lambda key: key != kept)


def _outline_of(learner: Learner) -> tuple[Any, ...]:
    """Return a model's weight shapes and activation types, which must match for fusion."""
    weights = (p for p in learner.model.parameters() if not torch.nn.parameter.is_lazy(p))
    kinds = (type(module) for module in learner.model.modules())
    activations = (kind for kind in kinds if kind.__module__ == torch.nn.ReLU.__module__)
    return tuple(weight.shape for weight in weights), tuple(activations)


def _reasons_of(models: list[ModelCall]) -> list[Any]:
    return [(model.fallback_reason, model.is_separate) for model in models]


def _tensors_of(request: _Request) -> list[Tensor]:
    """Return the call's tensors. A feed's batch is gathered only now, when the host needs it."""
    return trees.tensors_in(request.call.call) if request.call.feed else request.tensors


def _modes() -> Hashable:
    on_cpu = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    return keys.current_modes(), on_cpu
