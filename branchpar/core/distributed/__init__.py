"""Send results and errors between the ranks of a ``torch.distributed`` process group."""
