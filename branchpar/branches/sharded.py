"""Run the branches whose weights FSDP gathers and frees."""

from dataclasses import replace

from ..core.placement import is_accelerator
from .layout import BranchPlacement, Layout
from .options import Options


def for_fsdp(layout: Layout, options: Options) -> Layout:
    """Return the layout with all tasks in the loop's order, on the caller's stream and thread.

    Every rank has to issue its collectives in one order, and FSDP frees weights and reads
    gradients with no regard to other streams.
    """
    # Weights on the CPU say nothing, since FSDP may keep them there between calls.
    found = filter(is_accelerator, layout.all_devices)
    cuts = (device for cuts in options.cuts.values() for device in cuts.values())
    devices = dict.fromkeys([*options.devices.values(), *cuts, *found])
    if len(devices) > 1:
        raise ValueError(
            f"FSDP keeps a rank's weights on one device, but these are assigned to or found on "
            f"{' and '.join(map(str, devices))}.\n"
            "Give all of them the rank's device, or use DistributedDataParallel."
        )
    device = next(iter(devices), None)
    placements = tuple(
        BranchPlacement(branch.name, device, device is not None, None, branch.traits)
        for branch in layout.placements
    )
    return replace(layout, placements=placements, strategy="sequential")
