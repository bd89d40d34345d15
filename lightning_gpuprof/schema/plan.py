"""What ``plan`` is asked, and what it answers. Both pass between processes as JSON."""

from msgspec import Struct, field

from lightning_gpuprof.schema.records import Note, encodable

SHARDINGS = ("none", "ddp", "zero1", "zero2", "fsdp")  # the simplest first
AS_WRITTEN = "script"  # the method that trains the weights which a script does


class Question(Struct, kw_only=True):
    """What the user asks ``plan``. An empty list or None leaves the choice to the planner, or to the script."""

    devices: list[str]
    gpus: list[int] = field(default_factory=list)
    methods: list[str] = field(default_factory=list)
    precision: str | None = None
    global_batch: int | None = None  # the samples in one update, over all GPUs
    total_tokens: float | None = None
    total_samples: float | None = None
    price: float | None = None  # of one GPU for an hour
    links: dict[str, float] = field(default_factory=dict)
    save: int | None = None  # the plan to save as a full estimate, counted from 1
    dirpath: str = "gpuprof"


class Plan(Struct, kw_only=True):
    """One way to train. Sizes are one GPU's, and rates the whole job's. One that does not fit has no times."""

    method: str  # without "+checkpointing"
    checkpointing: bool
    device: str
    gpus: int
    nodes: int = 1
    sharding: str
    precision: str
    frozen_in_half: bool = False  # under 16-mixed, the frozen matrices are stored in float16
    batch: int  # of one GPU
    accumulate: int
    fits: bool
    peak_bytes: int
    reserved_bytes: int
    capacity_bytes: int  # what the GPU has for torch's allocator
    trainable_params: int  # that get a gradient
    as_written: bool = False  # a script on one GPU, with nothing changed
    step_time_s: float | None = None
    step_time_range_s: tuple[float, float] | None = None  # on fast and on slow links, where their rate is a guess
    exposed_communication_s: float | None = None  # of a step
    samples_per_s: float | None = None
    tokens_per_s: float | None = None
    hours: float | None = None
    cost: float | None = None


class Recipe(Struct, kw_only=True):
    """What a method does to this model. A path that ends in ".*" stands for a module's children."""

    trained: list[str] = field(default_factory=list)  # patterns for the names of the model's own weights that train
    trained_modules: list[str] = field(default_factory=list)  # beside adapters, the modules that hold those weights
    adapted: list[str] = field(default_factory=list)  # how the names of the layers with adapters end
    adapts_convolutions: bool = False
    with_experts: str | None = None  # the path of a model of transformers that has fused experts
    rank: int = 0  # of the adapters
    blocks: list[str] = field(default_factory=list)  # the paths of the repeated blocks
    recomputed: list[str] = field(default_factory=list)  # of those that are wrapped for checkpointing
    switches: dict[str, str] = field(default_factory=dict)  # the method by which a part checkpoints itself, by path
    blocks_in_backward: int = 0  # those from the first weight that trains on, in the order of their declaration
    has_unused_weights: bool = False  # which train, but may get no gradient in a step
    has_running_stats: bool = False  # as batch norms keep
    is_pretrained_model: bool = False  # of transformers, so its Trainer saves it with ``save_pretrained``
    has_cache: bool = False  # of keys and values, which transformers fills in training too
    lightning: str = "lightning.pytorch"  # the package whose Trainer takes the model


class Answer(Struct, kw_only=True):
    """The plans for one model, with what a report needs in order to describe them."""

    model: str
    params: int
    sample: str  # such as "2,048 tokens" or "3x224x224"
    trainer: str | None = None  # of a script: "lightning" or "transformers"
    script_precision: str | None = None
    blocks: list[str] = field(default_factory=list)  # the full names of the classes that FSDP wraps
    plans: list[Plan] = field(default_factory=list)  # the fastest first, and those that do not fit last
    recipes: dict[str, Recipe] = field(default_factory=dict)  # by method, with any "+checkpointing"
    notes: list[Note] = field(default_factory=list)
    saved: str | None = None  # the folder of the estimate that was asked for

    def __post_init__(self) -> None:
        self.model, self.saved = encodable(self.model), self.saved and encodable(self.saved)
