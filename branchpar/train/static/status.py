"""Tell how each model of a static trainer has run: to reports, to the log, and in warnings."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import NamedTuple

from ...core import fallback
from ...core.reasons import Cause, FallbackReason
from ...core.runtime.streams import can_capture
from ...core.summary import StreamUse, named
from ...core.switches import logger
from ...replay.fuse.choice import unbatched_names
from ..learner import Job, Learner
from .device_step import DeviceStep
from .fused import FusedUnit
from .model_call import ExecMode, ModelCall
from .param_store import why_stepped_eagerly
from .separate import SeparateStep


class RunStatus(NamedTuple):
    """How one model runs, for reports.

    Attributes:
        group: The number of its fused group, or of its stream.
        reason: Why it is not fused.
        eager_step: Why its optimizer's step is not part of the recorded work.
        stream_use: How the model's CUDA graph uses streams.
        unbatched: The operations that each member of its group runs on its own.
    """

    runs_as: str
    group: int | None = None
    reason: FallbackReason | None = None
    eager_step: FallbackReason | None = None
    stream_use: StreamUse | None = None
    unbatched: tuple[str, ...] = ()


def statuses_of(steps: Sequence[DeviceStep], models: Sequence[ModelCall]) -> dict[int, RunStatus]:
    """Return each model's ``RunStatus`` by its index. Those in ``steps`` are fused or replayed."""
    statuses, groups = {}, count(1)
    for step in steps:
        for stream, unit in enumerate(step.units):
            status = RunStatus("replay", stream, stream_use=step.stream_use)
            if isinstance(unit, FusedUnit):
                apart = unbatched_names(unit.fusion_group.tape)
                status = status._replace(runs_as="fused", group=next(groups), unbatched=apart)
            statuses.update(dict.fromkeys(unit.indices, status))
    for model in models:
        learner, index, reason = model.learner, model.learner.index, model.fallback_reason
        if index not in statuses:
            runs_as = "eager" if reason or model.exec_mode is ExecMode.EAGER else "warm-up"
            statuses[index] = RunStatus(runs_as, reason=reason or model.reason)
            continue
        updates = model.job is Job.TRAIN and learner.phase.is_last
        eager_step = why_stepped_eagerly(learner, model.record.graded) if updates else None
        statuses[index] = statuses[index]._replace(reason=model.reason, eager_step=eager_step)
    return statuses


class TrainerStatus:
    """Keeps for each job how the models last ran, and warns once of each fallback."""

    def __init__(self, learners: Sequence[Learner]) -> None:
        self.latest: dict[Job, dict[int, RunStatus]] = {}
        self._learners = learners
        self._warnings = fallback.WarnOnce()

    def log(self, job: Job) -> None:
        for index, status in self.latest[job].items():
            if status.runs_as != "warm-up":
                name, why = self._learners[index].name, status.reason
                because = f", since {why}" if why else ""
                logger.debug("Model %r (%s): %s%s", name, job.name, status.runs_as, because)

    def about_all(self, job: Job, chosen: Sequence[int], reason: FallbackReason) -> None:
        self.latest[job] = dict.fromkeys(chosen, RunStatus("eager", reason=reason))
        if reason.cause not in (Cause.UNSETTLED, Cause.STOPPED):
            self.warn(dict.fromkeys(chosen, reason))

    def about_separate(self, job: Job, steps: Mapping[int, SeparateStep]) -> None:
        statuses = self.latest[job] = dict(self.latest.get(job, {}))
        for index, step in steps.items():
            runs_as, why = step.replayer.state()
            eager_step = next(iter(step.replayer.eager_optimizers.values()), None)
            statuses[index] = RunStatus(runs_as, None, why or Cause.SEPARATE(), eager_step)
        self.warn({i: why for i, s in steps.items() for why in s.replayer.fallback_reasons[:1]})

    def warn(self, reasons: Mapping[int, FallbackReason | None]) -> None:
        by_reason: dict[str, list[Learner]] = {}
        for index, reason in reasons.items():
            if reason is not None and self._warnings.is_new((index, str(reason))):
                by_reason.setdefault(str(reason), []).append(self._learners[index])
        for words, new in by_reason.items():
            # A single model on the CPU had no fast path to lose.
            if len(self._learners) > 1 or can_capture(new[0].device):
                names = named([repr(learner.name) for learner in new])
                subject = f"model {names} runs" if len(new) == 1 else f"models {names} run"
                fallback.warn(f"{subject} eagerly: {words}.")
