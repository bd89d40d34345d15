"""A plan's row beside the full estimate of the same way to train."""

from lightning_gpuprof import estimate, methods

_STAGES = {"zero1": 1, "zero2": 2, "fsdp": 3}


def errors_against_estimate(workload, plan, links=None):
    """The plan's figures over the estimate's, less 1. The exposed time is compared as a share of the step."""
    method = methods.parse(plan.method + ("+checkpointing" if plan.checkpointing else ""))
    spread = (
        {"shards": plan.gpus, "zero": _STAGES[plan.sharding]} if plan.sharding in _STAGES else {"replicas": plan.gpus}
    )
    with methods.applied(method, workload.model):
        summary = estimate(
            workload.model,
            lambda: workload.step(plan.batch),
            workload.optimizer,
            plan.precision,
            device=plan.device,
            accumulate=plan.accumulate,
            quantize=method.quantize,
            links=links,
            **spread,
        ).to_dict()
    expected = {key: summary["memory"][key] for key in ("peak_bytes", "reserved_bytes")}
    if not plan.fits:
        return {key: getattr(plan, key) / value - 1 for key, value in expected.items()}
    assert summary["memory"]["fits"]
    expected["step_time_s"] = summary["step_time_s"]
    expected |= {key: summary["job"][key] for key in ("samples_per_s", "tokens_per_s") if summary["job"][key]}
    exposed_s = summary["exposed_communication_s"] / len(summary["steps"])
    errors = {key: getattr(plan, key) / value - 1 for key, value in expected.items()}
    return errors | {"exposed": (plan.exposed_communication_s - exposed_s) / plan.step_time_s}
