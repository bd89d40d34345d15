"""The Python that makes a Lightning or a Hugging Face Trainer train as a plan was predicted.

Every name from the user's model goes through `_literal`, so it stays text in the code too.
"""

import keyword

from lightning_gpuprof.reports.document import Code
from lightning_gpuprof.reports.plan.figures import kind, method_name
from lightning_gpuprof.schema.plan import AS_WRITTEN, Answer, Plan, Recipe

_COLUMNS = 96
_FLOAT_BYTES = 4
_NOTABLE_SHARE = 0.02  # of the peak
_DTYPES = {"bf16": "torch.bfloat16", "16": "torch.float16", "32": "torch.float32", "64": "torch.float64"}
# Each import, by a piece of text that the code contains only where it needs that import.
_IMPORTS = {
    "fnmatchcase(": "from fnmatch import fnmatchcase",
    "partial(": "from functools import partial",
    "torch.": "import torch",
    "Linear4bit(": "from bitsandbytes.nn import Linear4bit, Params4bit",
    "= Trainer(": "from {lightning} import Trainer",
    "MixedPrecision(": "from {lightning}.plugins import MixedPrecision",
    "ModelParallelStrategy(": "from {lightning}.strategies import ModelParallelStrategy",
    "LoraConfig(": "from peft import LoraConfig",
    "get_peft_model(": "from peft import get_peft_model",
    "inject_adapter_in_model(": "from peft import inject_adapter_in_model",
    "MixedPrecisionPolicy(": "from torch.distributed.fsdp import MixedPrecisionPolicy",
    "fully_shard(": "from torch.distributed.fsdp import fully_shard",
    "register_fsdp_forward_method(": "from torch.distributed.fsdp import register_fsdp_forward_method",
    "ZeroRedundancyOptimizer(": "from torch.distributed.optim import ZeroRedundancyOptimizer",
    "post_hook(": "from torch.optim.optimizer import register_optimizer_step_post_hook",
    "(checkpoint,": "from torch.utils.checkpoint import checkpoint",
    "TrainingArguments(": "from transformers import TrainingArguments",
}
_NOT_REENTRANT = '{"use_reentrant": False}'
_OF_TRANSFORMERS = "_checkpointing_enable"  # how the name of transformers' checkpointing switch ends
_NO_CHECKPOINTING = "# Turn off any activation checkpointing that the script has."
_HALVING = """\
for weight in model.parameters():  # autocast has no need of frozen matrices in float32
    if not weight.requires_grad and weight.dim() > 1:
        weight.data = weight.data.half()
"""
_SPLIT_OPTIMIZER = """
def configure_optimizers(plain=module.configure_optimizers):
    optimizer = plain()  # if it has a scheduler too, make this change in your own method
    return ZeroRedundancyOptimizer(optimizer.param_groups, type(optimizer))

module.configure_optimizers = configure_optimizers
"""


def trainer_code(answer: Answer, plan: Plan) -> Code:
    """The code for one plan, for the script's own kind of Trainer, or for Lightning's if a model was named."""
    recipe = answer.recipes[method_name(plan)]
    subject = f"plan {answer.plans.index(plan) + 1} ({method_name(plan)})"
    if answer.trainer == "transformers":
        title, lines = f"TrainingArguments for {subject}", _for_transformers(answer, plan, recipe)
    else:
        title, lines = f"Trainer arguments for {subject}", _for_lightning(answer, plan, recipe)
    return Code(title, [*_imports(lines, recipe.lightning), "", *lines])


def _imports(lines: list[str], lightning: str) -> list[str]:
    names: dict[str, list[str]] = {}
    for word, statement in _IMPORTS.items():
        if any(word in line for line in lines):
            start, _, name = statement.format(lightning=lightning).partition("import ")
            names.setdefault(start, []).append(name)
    return [f"{start}import {', '.join(imported)}" for start, imported in names.items()]


def _for_lightning(answer: Answer, plan: Plan, recipe: Recipe) -> list[str]:
    is_script = answer.trainer is not None
    patches_module = plan.sharding in ("zero1", "fsdp")
    model = "module" if is_script else "model"
    lines = _method_lines(plan, recipe, model, as_peft_model=False)
    lines += _checkpointing_lines(recipe.switches, recipe.recomputed, model)
    if is_script and not plan.checkpointing:
        lines.append(_NO_CHECKPOINTING)
    for path, switch in recipe.switches.items():
        if is_script and switch.endswith(_OF_TRANSFORMERS):
            lines.append(f"{_submodule(model, path)}.train()  # in eval mode it would recompute nothing")
    if not is_script:  # from_pretrained gives eval mode, which Lightning keeps, and the checkpoint's own dtype
        lines.append(f"model.to({_stored_dtype(plan)}).train()")
        if recipe.has_cache:
            lines.append("model.config.get_text_config().use_cache = False")
    if plan.frozen_in_half:
        lines += _HALVING.splitlines()
    if not is_script and _keeps_needless_gradients(plan):  # a script's plan counts them
        lines.append("# Free the gradients after each update. Lightning would keep them through the next forward.")
        lines.append("register_optimizer_step_post_hook(lambda optimizer, *_: optimizer.zero_grad())")
    if plan.sharding == "zero1":
        lines += _SPLIT_OPTIMIZER.splitlines()
    if plan.sharding == "fsdp":
        lines += _fully_shard_lines(plan, recipe, model)

    if is_script:
        legend = "# `module` is your LightningModule."
    else:
        legend = f"# `model` is the network in your LightningModule{', `module`' if patches_module else ''}."
    return [
        legend,
        *lines,
        f"batch_size = {plan.batch}  # for your DataLoader",
        *_call("trainer = Trainer", _trainer_arguments(plan, recipe)),
    ]


def _keeps_needless_gradients(plan: Plan) -> bool:
    """Whether Lightning would hold large gradients through the next forward for nothing.

    Gradients that accumulate are needed, and DeepSpeed frees its own.
    """
    are_large = _FLOAT_BYTES * plan.trainable_params > _NOTABLE_SHARE * plan.peak_bytes
    return are_large and plan.accumulate == 1 and plan.sharding != "zero2"


def _trainer_arguments(plan: Plan, recipe: Recipe) -> dict[str, str | None]:
    ddp = '"ddp_find_unused_parameters_true"' if recipe.has_unused_weights else '"ddp"'
    strategies = {
        "none": None,
        "ddp": ddp,
        "zero1": ddp,
        "zero2": '"deepspeed_stage_2"',
        "fsdp": f"ModelParallelStrategy(data_parallel_size={plan.gpus}, tensor_parallel_size=1)",
    }
    nodes = _equal_nodes(plan)
    arguments = {
        "accelerator": '"gpu"',
        "devices": str(plan.gpus // nodes),
        "num_nodes": str(nodes) if nodes > 1 else None,
        "strategy": strategies[plan.sharding],
        "accumulate_grad_batches": str(plan.accumulate) if plan.accumulate > 1 else None,
    }
    if plan.sharding == "fsdp" and plan.precision == "16-mixed":  # the strategy refuses the name, but it needs a scaler
        return arguments | {"plugins": 'MixedPrecision("16-mixed", "cuda")'}
    casts_itself = plan.sharding == "fsdp" and _is_mixed(plan)
    return arguments | {"precision": _literal("32-true" if casts_itself else plan.precision)}


def _fully_shard_lines(plan: Plan, recipe: Recipe, model: str) -> list[str]:
    """Shard with ``fully_shard``. Lightning's FSDPStrategy would keep, and send, gradients of frozen weights too."""
    body, policy = ['mesh = module.device_mesh["data_parallel"]'], ""
    if _is_mixed(plan) and recipe.has_running_stats:
        body.append(f"for layer in {model}.modules():")
        body.append('    if getattr(layer, "track_running_stats", False):  # these need weights in float32')
        body.append("        fully_shard(layer, mesh=mesh)")
    if _is_mixed(plan):
        body.append(f"policy = MixedPrecisionPolicy({_computed_dtype(plan)}, reduce_dtype=torch.float32)")
        policy = ", mp_policy=policy"
    body += _listed("for part in [", [*_submodules(model, recipe.blocks), model], "]:")
    body.append(f"    fully_shard(part, mesh=mesh{policy})")
    if model == "module":
        body += [f'register_fsdp_forward_method(module, "{stage}_step")' for stage in ("training", "validation")]
    indented = [f"    {line}" for line in body]
    return ["", "def configure_model():", *indented, "", "module.configure_model = configure_model"]


def _for_transformers(answer: Answer, plan: Plan, recipe: Recipe) -> list[str]:
    own_switch = next((name for name in recipe.switches.values() if name.endswith(_OF_TRANSFORMERS)), None)
    # The Trainer saves with save_pretrained, and from_pretrained reads adapters back only if a PeftModel saved them.
    has_dora_beside_experts = kind(plan) == "dora" and recipe.with_experts is not None
    as_peft_model = recipe.is_pretrained_model and not has_dora_beside_experts
    lines = _checkpointing_lines({} if own_switch else recipe.switches, recipe.recomputed, "model")
    lines += _method_lines(plan, recipe, "model", as_peft_model)
    if not plan.checkpointing:
        lines.append(_NO_CHECKPOINTING)
    if plan.precision != answer.script_precision:
        lines.append(f"model.to({_stored_dtype(plan)})")
    stage = {"zero1": 1, "zero2": 2}.get(plan.sharding)
    half = _is_mixed(plan) or stage is not None  # DeepSpeed would cast the model back to float32
    arguments = {
        "per_device_train_batch_size": str(plan.batch),
        "gradient_accumulation_steps": str(plan.accumulate),
        "bf16": str(half and plan.precision.startswith("bf16")),
        "fp16": str(half and plan.precision.startswith("16")),
        "ddp_find_unused_parameters": str(recipe.has_unused_weights) if plan.sharding == "ddp" else None,
    }
    if own_switch:
        setting = own_switch.removesuffix("_enable")
        arguments |= {setting: "True", f"{setting}_kwargs": _NOT_REENTRANT}
    if stage:
        lines.append('auto = {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto"}')
        lines.append('auto |= {"gradient_clipping": "auto", "bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}}')
        arguments["deepspeed"] = f'auto | {{"zero_optimization": {{"stage": {stage}}}}}'
    if plan.sharding == "fsdp":
        classes = ", ".join(_literal(name.rpartition(".")[2]) for name in answer.blocks)
        arguments["fsdp"] = "True"
        arguments["fsdp_config"] = f'{{"version": 2, "transformer_layer_cls_to_wrap": [{classes}]}}'
    lines += _call("arguments = TrainingArguments", arguments)
    if plan.gpus > 1:
        nodes = _equal_nodes(plan)
        launcher = f"torchrun --nnodes {nodes}" if nodes > 1 else "torchrun"
        lines.append(f"# Start the script with: {launcher} --nproc-per-node {plan.gpus // nodes}")
    return ["# `model` is your model. Keep your other arguments, such as the learning rate.", *lines]


def _method_lines(plan: Plan, recipe: Recipe, model: str, as_peft_model: bool) -> list[str]:
    """Add the method's adapters, and choose the weights that train. Both come from the recipe, whatever the method."""
    if plan.method == AS_WRITTEN:
        return []
    if plan.method == "full":
        return [f"{model}.requires_grad_(True)"]
    lines = []
    patterns = list(map(_literal, recipe.trained))
    if recipe.adapted:
        lines += _adapter_lines(recipe, model, kind(plan) == "dora", as_peft_model)
        lines += _four_bit_lines(plan, model) if kind(plan) == "qlora" else []
        if as_peft_model or not (patterns or recipe.with_experts):  # peft has frozen all else
            return lines
        patterns.append('"*.lora_*"')
    return [
        *lines,
        *_listed("trained = [", patterns, "]"),
        f"for name, weight in {model}.named_parameters():",
        "    weight.requires_grad_(any(fnmatchcase(name, pattern) for pattern in trained))",
    ]


def _adapter_lines(recipe: Recipe, model: str, is_dora: bool, as_peft_model: bool) -> list[str]:
    lines, target = _listed("layers = [", list(map(_literal, recipe.adapted)), "]"), model
    if recipe.with_experts is not None and is_dora:
        lines.append("# The list keeps peft from the fused experts, for which it has no DoRA.")
        target = f"torch.nn.ModuleList([{model}])"
    elif recipe.with_experts is not None:  # peft finds them in no other way
        lines, target = ['layers = "all-linear"'], _submodule(model, recipe.with_experts)
    settings = f"r={recipe.rank}, target_modules=layers" + (", use_dora=True" if is_dora else "")
    if as_peft_model:
        if recipe.trained_modules:
            lines += _listed("head = [", list(map(_literal, recipe.trained_modules)), "]")
            settings += ", modules_to_save=head"
        lines.append(f"adapters = LoraConfig({settings})")
        lines.append(f"{model} = get_peft_model({model}, adapters, autocast_adapter_dtype=False)")
    else:
        lines.append("# Adapters rename the weights. To load saved ones, add the adapters and call load_state_dict.")
        lines.append(f"inject_adapter_in_model(LoraConfig({settings}), {target})")
    if recipe.adapts_convolutions:
        lines += [
            f"for layer in {model}.modules():  # peft hides settings such as a stride, which some models read",
            '    for name in getattr(getattr(layer, "base_layer", None), "__constants__", ()):',
            "        vars(layer).setdefault(name, getattr(layer.base_layer, name))",
        ]
    return lines


def _four_bit_lines(plan: Plan, model: str) -> list[str]:
    """Swap in 4-bit layers. A loader's own quantization would put every rank's model on the first GPU."""
    # FSDP casts what it gathers, which would destroy packed weights in any other dtype.
    storage = f", quant_storage={_computed_dtype(plan)}" if plan.sharding == "fsdp" else ""
    return [
        f"for layer in {model}.modules():  # these weights are packed as they go to the GPU",
        '    if type(plain := getattr(layer, "base_layer", None)) is torch.nn.Linear:',
        "        sizes = plain.in_features, plain.out_features",
        f'        layer.base_layer = packed = Linear4bit(*sizes, compute_dtype={_computed_dtype(plan)}, device="meta")',
        f'        packed.weight = Params4bit(plain.weight.data, quant_type="nf4", module=packed{storage})',
        "        packed.bias = plain.bias",
    ]


def _checkpointing_lines(switches: dict[str, str], blocks: list[str], model: str) -> list[str]:
    lines = [
        f"{_submodule(model, path)}.{switch}({_NOT_REENTRANT if switch.endswith(_OF_TRANSFORMERS) else ''})"
        for path, switch in switches.items()
    ]
    if blocks:
        lines += _listed("for block in [", _submodules(model, blocks), "]:")
        lines.append("    block.forward = partial(checkpoint, block.forward, use_reentrant=False)")
    return lines


def _equal_nodes(plan: Plan) -> int:
    """The fewest nodes that hold the plan's GPUs in equal numbers, as a launcher needs."""
    return next(nodes for nodes in range(plan.nodes, plan.gpus + 1) if plan.gpus % nodes == 0)


def _is_mixed(plan: Plan) -> bool:
    return plan.precision.endswith("-mixed")


def _computed_dtype(plan: Plan) -> str:
    return _DTYPES[plan.precision.partition("-")[0]]


def _stored_dtype(plan: Plan) -> str:
    return "torch.float32" if _is_mixed(plan) else _computed_dtype(plan)


def _submodules(model: str, paths: list[str]) -> list[str]:
    return [
        f"*{_submodule(model, path.removesuffix('.*'))}.children()" if path.endswith(".*") else _submodule(model, path)
        for path in paths
    ]


def _submodule(model: str, path: str) -> str:
    """An expression for the module at this path."""
    parts = path.split(".") if path else []
    if all(part.isascii() and part.isidentifier() and not keyword.iskeyword(part) for part in parts):
        return ".".join([model, *parts])
    return f"{model}.get_submodule({_literal(path)})"


def _literal(text: str) -> str:
    """A string literal, in double quotes where those need no escaping."""
    literal = ascii(text)
    return literal if '"' in literal or "'" in text else f'"{literal[1:-1]}"'


def _call(function: str, arguments: dict[str, str | None]) -> list[str]:
    """The lines of a call with keyword arguments. An argument that is None is left out."""
    items = [f"{key}={value}" for key, value in arguments.items() if value]
    lines = _listed(f"{function}(", items, ")")
    return lines if len(lines) == 1 else [lines[0], *(f"    {item}," for item in items), lines[-1]]


def _listed(opening: str, items: list[str], closing: str) -> list[str]:
    """Items between brackets: on one line if that fits, else on as few as it takes."""
    line = opening + ", ".join(items) + closing
    if len(line) <= _COLUMNS:
        return [line]
    rows: list[str] = []
    for item in items:
        if rows and len(f"{rows[-1]} {item},") <= _COLUMNS:
            rows[-1] += f" {item},"
        else:
            rows.append(f"    {item},")
    return [opening, *rows, closing]
