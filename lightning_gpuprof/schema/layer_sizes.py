"""The sizes that each layer has, beside the costs of its passes.

Totals, roll-ups, comparisons and reports all follow this table. A new size needs a row here, a field in
`records.Layer`, one in `summary.LayerRow` (and in `summary.Memory` for its total), and the capture that fills it.
"""

from typing import NamedTuple


class LayerSize(NamedTuple):
    key: str  # the field of a summary's layer row
    label: str  # as a heading
    unit: str  # "B", or "" for a count
    compared: bool = True  # whether a comparison has it for each layer
    of_module: bool = True  # saved with the module in `records.Layer`; else with each step, by layer


LAYER_SIZES = (
    LayerSize("saved_bytes", "Saved for backward", "B", of_module=False),
    LayerSize("trainable_params", "Trainable parameters", ""),
    LayerSize("param_bytes", "Parameters", "B", compared=False),
    LayerSize("grad_bytes", "Gradients", "B"),
    LayerSize("optimizer_bytes", "Optimizer state", "B"),
    LayerSize("buffer_bytes", "Buffers", "B", compared=False),
)

# The costs in a layer's row: the three passes, and all else that ran under its name.
LAYER_COSTS = ("forward", "backward", "recompute", "other")
