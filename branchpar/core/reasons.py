"""Why work leaves a fast path. A reason is data, and becomes a sentence where it is shown."""

import enum
from typing import Any, NamedTuple

from .fallback import users_line
from .runtime.generators import OUTSIDE_TORCH, States, advanced

_KEEP_TENSOR = "keep the value as a tensor, or return it and read it outside"


class Cause(enum.Enum):
    """Lists the causes of a fallback, each with its sentence.

    Call one to get a ``FallbackReason``. By default, ``where`` is the user's running line.
    """

    def __call__(
        self, what: object = "", where: str | None = None, **more: Any
    ) -> "FallbackReason":
        if where is None:
            where = users_line() if "{where}" in self.value else ""
        return FallbackReason(self, what, where, **more)

    # The modules, and the arguments and results of a call
    GLOBAL_HOOK = "all modules have a hook, which is taken to need every call"
    ACCUMULATION_HOOK = "a parameter has a hook on the accumulation of its gradient"
    PARAMETER_HOOK = "a parameter has a hook, which only CapturedStep and static branches replay"
    REGISTERS_HOOK = "it registers a hook on a weight, an argument or a result as it runs"
    HOOK_CHANGES = "a hook that it registers as it runs removes or changes itself"
    DATA_PARALLEL = "its DistributedDataParallel {what}"
    BUSY_REDUCER = "DistributedDataParallel has yet to settle its buckets, or awaits a backward"
    REPLICA_INSIDE = "{what} is a DistributedDataParallel, which only a CapturedStep replays"
    SHARDED = "FSDP gathers and frees its weights on every call"
    TORCHSCRIPT = "{what} is TorchScript, whose modes and attributes cannot be guarded"
    CHANGES_ITSELF = (
        "it changes {what} as it runs{where}, and a replay would not; "
        "move that line out of the replayed code, or update a tensor in place"
    )
    ITERATOR = "it uses the iterator {what}{where}; take its items outside, and pass them in"
    TOO_MUCH_STATE = (
        "{what} holds more than can be checked before each replay; "
        "pass in the part that a call needs, or keep it in a tensor"
    )
    RESTLESS = "{what} changes between nearly all calls; keep what changes in a tensor, in place"
    UNSETTLED = "its shapes or settings change too often for a recording"
    STOPPED = "stop_recording() came before this kind of call was recorded"
    SPANS = "it spans {what}"
    NEW_DEVICE = "it uses {what}{where} on some calls only"
    NO_GRAPH_ACROSS = "one CUDA graph over {where} fails a trial ({what}); use static=True"
    STATEFUL_CRITERION = (
        "the criterion {what} changes itself as it runs, so models on all devices take turns with "
        "it; give each its own with Each"
    )
    NO_ROOM = "its recording would leave too little memory for the eager calls beside it"
    FILLS_GPU = (
        "its operations fill the GPU, so replay has nothing to gain, and its code may do more "
        "work under a capture"
    )
    NO_FLOAT64 = "{what} has no float64, which fused models need"
    NO_GPU_WORK = "it does no work on a GPU"
    ODD_TENSOR = "{what} is a sparse, nested or subclassed tensor"
    ODD_OBJECT = "{what}, whose contents a replay cannot follow"
    ARGUMENT_ATTRIBUTE = (
        "it reads {what}{where}, an attribute of an argument that a replay cannot follow; "
        "pass that value as an argument of its own"
    )
    KEPT_RESULT = "a result is a {what} that outlasts the call"
    CHANGES_ARGUMENTS = "it changes a container or a flag of its arguments"
    ARGUMENT_NEEDS_GRADIENT = "an argument needs a gradient"
    WRITES_ARGUMENT = "it writes to an argument{what}"

    # Operations
    OPAQUE = "{what}{where} cannot be recorded"
    ODD_OPERAND = "{what}{where} uses a sparse, nested or subclassed tensor"
    RECORDING_FAILED = "recording failed{where} ({what})"
    OTHER_ALLOCATOR = (
        "the {what} allocator cannot keep a CUDA graph's memory; "
        "use the native backend in PYTORCH_CUDA_ALLOC_CONF"
    )
    ON_CPU = "{what}{where} works on the CPU; move those tensors to the GPU"
    NEEDS_HOST = "{what} needs the CPU on every call"
    UPLOADS = "{what}{where} moves data between the CPU and the GPU; keep it on the GPU"
    UPLOADS_IN_KERNEL = "{what}{where} moves data between the CPU and the GPU inside its kernel"
    DOWNLOADS = f"{{what}} moves data between the CPU and the GPU; {_KEEP_TENSOR}"
    MIXES_PRECISIONS = "{what}{where} mixes half precision with a tensor on the CPU; move that one"
    GIVES_VALUES = f"{{what}} gives Python a tensor's values; {_KEEP_TENSOR}"
    GIVES_NUMBER = f"{{what}} to give Python a number; {_KEEP_TENSOR}"
    READS_VALUES = "{what}{where} reads a tensor's values"
    UNSTEADY_READ = (
        "the outcome of {what} changes too often for a replay to pay; "
        "use torch.where or a fixed size instead"
    )
    CAUGHT_ERROR = "{what} raises an error that the code catches"
    WORK_CHANGES = "its work changes between calls: {what}"
    OTHER_ARGUMENTS = "{what} got other arguments than before; pass what changes as a tensor"
    OTHER_OPERATION = "it ran {what} where it used to run {where}; pass what changes as a tensor"
    OTHER_TENSORS = "it uses or returns other tensors than before"

    # torch.compile
    COMPILED_UNREAD = (
        "it has compiled code whose settings cannot be guarded, such as an optimizer's step"
    )
    COMPILED_GRAPHS = (
        "its compiled code{where} has CUDA graphs of its own; compile it without "
        'mode="reduce-overhead", or with "max-autotune-no-cudagraphs"'
    )
    COMPILED_HOST = "its compiled code{where} needs the CPU, for {what}; move that out of it"
    RECOMPILES = "torch.compile would compile its code{where} again, which a capture cannot hold"

    # Random numbers
    OWN_GENERATOR = "{what}{where} draws from a generator of its own; use torch's default one"
    DRAWS_OUTSIDE_TORCH = "it draws from Python's or NumPy's random generator; use torch's instead"
    SEEDS = "it seeds or rewinds the random generator"
    CHECKPOINTED_CHANGE = (
        "{what}{where} works in another way under a capture, and a checkpoint has to repeat it; "
        "a CapturedStep replays that"
    )
    REWINDS_TOO_FAR = "a checkpoint repeats {what}{where} across a wait, or on another device"

    # Gradients and optimizers
    IN_BACKWARD = "in its backward, {what}"
    WAITS_IN_BACKWARD = "{what}{where} waits for the GPU during backward; avoid that operation"
    BACKWARD_READS = "its backward reads values: {what}"
    BACKWARD_WRITES = "its backward draws random numbers or updates state"
    BACKWARD_IN_FORWARD = "it calls backward or autograd.grad in its forward"
    BACKWARD_LATER = "its result needs a backward later; detach it, or use torch.no_grad()"
    BACKWARD_OUTSIDE = "its backward reaches a tensor from outside the step"
    SELECTIVE = "a selective checkpoint serves only one backward; a CapturedStep replays that"
    REENTRANT_HOOK = "a weight has a hook, which a reentrant checkpoint may fire several times"
    DIFFERENTIATED_TWICE = (
        "backward mostly has create_graph=True, which repeats the forward eagerly; "
        "put the whole step in a CapturedStep instead"
    )
    FOREIGN_LEAF = "it uses a tensor that needs a gradient but is not one of its parameters"
    STRAY_GRADIENT = "a tensor that is not in its optimizer gets a gradient"
    REPLACES_GRADIENTS = "the step of {what} replaces or clears gradients"
    OTHER_GRADIENTS = "other parameters get a gradient than before"
    OTHER_STEPS = "its optimizers' steps change between calls"
    CHANGES_SETTINGS = "it changes an optimizer's settings; step schedulers outside it"
    STEPS_SCHEDULER = "it steps a scheduler; do that outside it"
    INDIRECT_STEP = "it steps an optimizer{where} other than as optimizer.step()"
    CLOSURE = "optimizer.step{where} takes a closure"
    LINE_SEARCH = "{what} decides on the host how often to call the loss"
    SCALED_STEP = "optimizer.step{where} is driven by a GradScaler, and {what}"
    WAITS_AFTER_STEP = (
        "{where} waits for the GPU after {what}, which cannot be undone; use SGD, Adam or AdamW"
    )

    # Why an optimizer's own step runs
    OTHER_OPTIMIZER = "only SGD, Adam and AdamW are recorded"
    STEP_REPLACED = "its step has been replaced"
    HAS_HOOK = "{what} has a hook"
    SETTING_ON_GPU = "a setting is a tensor on the GPU"
    DIFFERENTIABLE = "it is differentiable"
    STEPS_TWICE = "it steps more than once"
    SHARED_TENSOR = "a parameter is listed twice, or a tensor of its state is shared"
    OTHER_DTYPES = "its tensors are not all float32 or float64"
    SCALER_DECIDES = "a float16 scaler decides on the host whether to step"

    # Why models are not fused
    ALONE = "no other model does the same operations"
    UNLIKE = "no other model does the same operations; unlike model {where}, {what}"
    TOO_LARGE = "its operations are too large to gain from it"
    TOO_FEW = "so few models are faster on streams"
    OWN_BACKWARDS = (
        "each may get a backward of its own, which would also reach the others' arguments; "
        "give them a built-in merge"
    )
    DRAWS = "it draws random numbers, which would not be the plain loop's"
    SHARES_STATE = "it shares state with another model"
    SEPARATE = "it needs the CPU during a call or notices a capture, so it has graphs of its own"
    ODD_PARAMETERS = "its parameters differ in dtype, are empty, or are listed twice"
    WRITES_PARAMETER = "its forward writes to a parameter"
    USES = "it uses {what}{where}"
    NO_BATCHED_FORM = "{what}{where} has no batched form"
    BATCHED_FORM_FAILED = "its batched form failed ({what})"
    READS_UNWRITTEN = "{what}{where} reads what no operation wrote"
    TENSOR_FROM_DATA = "it makes a tensor from Python's data{where}"
    UNEXPLAINED = "its operations do not account for its results"
    NEVER_FINITE = "its results are never finite, so a batched form cannot be checked"

    # Why a solver is slower
    UNTRACEABLE = "it cannot be traced"
    SWITCHED_OFF = "BRANCHPAR_OFF turns {what} off"
    TOO_WIDE = "it has over {what} unknowns"
    FAILS = "{what} fails{where}"
    NO_SCALAR_FORM = "{what}{where} cannot be put into a kernel"
    LARGE_TENSORS = (
        "a problem's tensors are too large for a kernel, which takes {what} numbers each"
    )
    LONG_KERNEL = "its kernel would have too many operations, and take too long to compile"
    MUCH_MEMORY = "a problem has too many samples for a kernel to keep"
    MANY_INPUTS = "a kernel takes up to {what} arrays"
    NO_COMPILER = "there is no C++ compiler"
    OTHER_DEVICE = "kernels run on the CPU and on NVIDIA's GPUs"
    SMALL_JOB = "a kernel is tried only from {what} problems on"
    KERNEL_DIFFERS = "its kernel gives other values in a trial"
    CHECKED_ON_HOST = "{what} has to be checked on the host"


class FallbackReason(NamedTuple):
    """Says why work left a fast path: the cause, the operation or object, and the user's line.

    A ``general`` reason is not caused by any one branch. A ``lasting`` one holds for later calls.
    """

    cause: Cause
    what: object = ""
    where: str = ""
    branch: str | None = None
    general: bool = False
    lasting: bool = False

    def __str__(self) -> str:
        return str(self.cause.value.format(what=self.what, where=self.where))


class Unreplayable(Exception):
    """Raised to abort a CUDA graph capture before an operation that cannot be captured."""

    def __init__(self, fallback_reason: FallbackReason) -> None:
        super().__init__(fallback_reason)
        self.fallback_reason = fallback_reason


def first_line(error: BaseException) -> str:
    return (str(error).splitlines() or [type(error).__name__])[0]


def why_draws_differ(
    earlier: tuple[States, States], now: tuple[States, States], *, draws: bool
) -> FallbackReason | None:
    """Given RNG states before and after two calls, return why a replay would draw differently."""
    both = (earlier[0].keys() & now[0].keys()) - OUTSIDE_TORCH
    ends_alike = any(earlier[0][g] != now[0][g] and earlier[1][g] == now[1][g] for g in both)
    if ends_alike or (draws and advanced(*now) <= OUTSIDE_TORCH):
        return Cause.SEEDS()
    if advanced(*earlier) & advanced(*now) & OUTSIDE_TORCH:
        return Cause.DRAWS_OUTSIDE_TORCH()
    return None
