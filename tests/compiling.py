"""Compile with Inductor on a GPU, and elsewhere with a quick stand-in that has its habits."""

import torch
from functorch.compile import min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.output_code import CompiledFxGraph


def _as_inductors(module, _, *, is_backward=False):
    """Wrap a graph as Inductor does. A backward spoils the saved tensors that it may reuse."""
    inputs = list(module.graph.find_nodes(op="placeholder"))
    copies = module.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    metadata = torch._guards.TracingContext.get().fw_metadata
    donated = list(metadata.bw_donated_idxs or ()) if is_backward else []

    def run(arguments):
        results = module.forward(*arguments)
        kept = {x.untyped_storage().data_ptr() for x in results if torch.is_tensor(x)}
        for tensor in map(arguments.__getitem__, donated):
            is_activation = tensor.is_floating_point() and tensor.dim() > 0
            if is_activation and tensor.untyped_storage().data_ptr() not in kept:
                tensor.data.fill_(torch.nan)
        arguments.clear()
        return results

    graph = object.__new__(CompiledFxGraph)
    graph.current_callable, graph.fx_kwargs, graph._boxed_call = run, {}, True
    graph.compiled_fn_runner = None
    graph.mutated_input_idxs = [inputs.index(node.args[0]) for node in copies]
    return graph


stand_in = aot_autograd(
    fw_compiler=_as_inductors,
    bw_compiler=lambda *args: _as_inductors(*args, is_backward=True),
    partition_fn=min_cut_rematerialization_partition,
    keep_inference_input_mutations=True,
)


def backend_for(device):
    return "inductor" if torch.device(device).type == "cuda" else stand_in


def compilations():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]
