"""What the fast path has to tell: how each model last ran, and one warning for each fallback."""

from collections.abc import Mapping, Sequence

from ...core import fallback
from ...core.reasons import Cause, FallbackReason
from ...core.runtime.streams import can_capture
from ...core.summary import named
from ..learner import Job, Learner
from .separate import SeparateStep
from .step_plan import RunStatus


class TrainerStatus:
    def __init__(self, learners: Sequence[Learner]) -> None:
        self.latest: dict[Job, dict[int, RunStatus]] = {}
        self._learners = learners
        self._warnings = fallback.WarnOnce()

    def about_all(self, job: Job, chosen: Sequence[int], reason: FallbackReason) -> None:
        self.latest[job] = dict.fromkeys(chosen, RunStatus("eager", reason=reason))
        if reason.cause is not Cause.UNSETTLED:
            self.warn(dict.fromkeys(chosen, reason))

    def about_separate(self, job: Job, steps: Mapping[int, SeparateStep]) -> None:
        statuses = self.latest[job] = dict(self.latest.get(job, {}))
        for index, step in steps.items():
            runs_as, why = step.replayer.state()
            eager_step = next(iter(step.replayer.eager_optimizers.values()), None)
            statuses[index] = RunStatus(runs_as, None, why or Cause.SEPARATE(), eager_step)
        self.warn({i: why for i, own in steps.items() for why in own.replayer.fallback_reasons[:1]})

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
