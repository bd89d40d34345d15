"""What the user wrote to cause a host synchronisation, and what avoids it."""

import re
from typing import NamedTuple

from lightning_gpuprof.analysis.findings.optimizer import can_be_fused
from lightning_gpuprof.analysis.flops.known_gpus import peaks_of
from lightning_gpuprof.analysis.totals.rank_run import RankRun
from lightning_gpuprof.schema.diagnosis import BETWEEN_STEPS, StallSite

TRAINER_COPIES = 'Give TrainingArguments dataloader_pin_memory=True and accelerator_config={"non_blocking": True}.'

_READ = "Keep the value on the GPU (log or sum the detached tensor), and read it only now and then."
_SELECT = "The result's size depends on the data: keep the shape, with torch.where or by multiplying with the mask."
_COPIES = ("aten::to", "aten::copy_", "aten::_to_copy")


class Remedy(NamedTuple):
    call: str
    advice: str | None  # None for a library's call that nothing avoids


# By the outermost operator, or by the direction of a copy.
_OWN_CALLS = {
    "aten::item": Remedy("reading a value (.item(), float(), printing)", _READ),
    "aten::is_nonzero": Remedy("a branch on a tensor", "Choose with torch.where, or make the check only now and then."),
    "aten::nonzero": Remedy("nonzero()", _SELECT),
    "aten::masked_select": Remedy("masked_select()", _SELECT),
    "aten::index": Remedy("indexing with a mask, or with an index on the host", _SELECT),
    "aten::index_put_": Remedy("assigning through a mask or an index", "Use torch.where or masked_fill."),
    "to_host": Remedy("a copy to the host (.cpu(), .tolist())", _READ),
    "to_device": Remedy(
        "a blocking copy to the GPU (.to(), .cuda(), torch.tensor())",
        "Make constants once, on the GPU. Copy batches with pin_memory=True and non_blocking=True.",
    ),
    BETWEEN_STEPS: Remedy("a call between steps (such as .item())", _READ),
    "": Remedy("a synchronize() call", "Remove it; to time the GPU, use CUDA events."),
}
_OTHER_ADVICE = "Use an operator whose result does not have to reach the host."


class _LibrarySetting(NamedTuple):
    """A library's line cannot be edited, but a setting may avoid it."""

    function: str  # a pattern for its start
    kinds: tuple[str, ...]  # keys of `_OWN_CALLS`; none for any
    advice: str


_LIGHTNING = r"(pytorch_)?lightning"
_SETTINGS = (
    _LibrarySetting(
        r"transformers\.trainer\.(_inner_training_loop|_run_epoch)",
        ("aten::is_nonzero",),
        "It is the Trainer's check for NaN: give TrainingArguments logging_nan_inf_filter=False. That changes only "
        "the loss that it logs.",
    ),
    _LibrarySetting(
        r"transformers\.trainer\._maybe_log_save_evaluate", (), "Raise logging_steps in TrainingArguments."
    ),
    _LibrarySetting(r"transformers\.trainer\.\w*input_tokens", (), "Leave include_num_input_tokens_seen off."),
    _LibrarySetting(
        r"transformers\.(trainer\._prepare_input|tokenization)|accelerate\.", ("to_device",), TRAINER_COPIES
    ),
    _LibrarySetting(r"torchmetrics\.\S*(validation|check)", (), "Give the metric validate_args=False."),
    _LibrarySetting(_LIGHTNING + r"\S*to_tensor", (), "Give self.log a tensor that is on the GPU, not a number."),
    _LibrarySetting(_LIGHTNING + r"\S*batch_to", ("to_device",), "Give the DataLoader pin_memory=True."),
    _LibrarySetting(
        _LIGHTNING + r"\S*to_item",
        (),
        "Lightning reads what is logged with prog_bar=True after every batch, even with no bar, and the rest every "
        "log_every_n_steps: give self.log prog_bar=False, and keep that number high.",
    ),
)


def remedy_for(site: StallSite, run: RankRun) -> Remedy:
    kind = site.operator
    if site.phase == BETWEEN_STEPS:
        kind = BETWEEN_STEPS
    elif site.operator in _COPIES:
        kind = "to_host" if site.copy == "to_host" else "to_device"
    own = _OWN_CALLS.get(kind, Remedy(kind, _OTHER_ADVICE))
    setting = _setting_for(site.function, kind, run)
    if not site.library and setting is None:
        return own
    return Remedy(f"{own.call.partition(' (')[0]} in {site.function or site.library}", setting)


def _setting_for(function: str, kind: str, run: RankRun) -> str | None:
    if function.startswith("torch.amp.grad_scaler."):
        if can_be_fused(run):
            return "The gradient scaler does not wait with an optimizer that has fused=True."
        has_bfloat16 = "bfloat16" in peaks_of(run.header.device).flops_per_s
        return "Mixed precision in bfloat16 needs no gradient scaler." if has_bfloat16 else None
    fitting = (one for one in _SETTINGS if re.match(one.function, function) and (not one.kinds or kind in one.kinds))
    return next((setting.advice for setting in fitting), None)
