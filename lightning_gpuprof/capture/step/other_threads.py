"""Layers that ran on other Python threads, where torch's profiler sees no operators."""

from msgspec import structs

from lightning_gpuprof.schema.records import Note, Step, Work, WorkTable, add_table, add_work

_UNSEEN = "(layers on other threads)"
_DATA_PARALLEL = Note(
    "data-parallel",
    "nn.DataParallel runs copies of the layers on other threads, where their work cannot be counted or timed. Use DDP: "
    "start the script with torchrun, or show it one GPU with CUDA_VISIBLE_DEVICES.",
)
_THREADS = Note("threads", "Layers ran on other Python threads, where their FLOPs cannot be counted.")


class OtherThreads:
    """Keeps the figures of such layers from passing for complete."""

    def __init__(self) -> None:
        self.layers: set[str] = set()  # on threads of the user's own
        self.has_data_parallel = False
        self.has_replicas = False  # it really spread the batch over several devices

    def notes(self) -> list[Note]:
        notes = [_DATA_PARALLEL] if self.has_data_parallel or self.has_replicas else []
        return [*notes, _THREADS] if self.layers else notes

    def marked(self, step: Step, all_layers: list[str]) -> Step:
        """The step with those layers' work as uncounted. Their nodes cannot be told apart, so backward is too."""
        unseen = all_layers if self.has_replicas else sorted(self.layers)
        if not unseen:
            return step
        layers: WorkTable = {}
        add_table(layers, step.layers)
        passes = ("forward", "backward") if step.layers.get("backward") else ("forward",)
        for phase in passes:
            for name in unseen:
                add_work(layers, phase, name, Work(uncounted=1))
        return structs.replace(step, layers=layers, uncounted_ns={**step.uncounted_ns, _UNSEEN: 0}, saved_bytes=None)
