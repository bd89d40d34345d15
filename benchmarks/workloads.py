"""The models that the benchmarks train, each with a batch."""

import torch
from torch import nn

Workload = tuple[nn.Module, torch.Tensor]


def mobilenet() -> Workload:
    import torchvision

    return torchvision.models.mobilenet_v2(num_classes=10), torch.randn(2, 3, 224, 224)


def resnet50() -> Workload:
    import torchvision

    return torchvision.models.resnet50(), torch.randn(8, 3, 224, 224)


def lora_llama(layers: int = 4, width: int = 128) -> Workload:
    import peft
    import transformers

    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        num_attention_heads=8,
        num_key_value_heads=2,
        intermediate_size=width * 11 // 4,
        vocab_size=1000,
        use_cache=False,
    )
    lora = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"])
    return peft.inject_adapter_in_model(lora, transformers.LlamaForCausalLM(config)), torch.randint(1000, (2, 256))


def large_lora_llama() -> Workload:
    return lora_llama(layers=16, width=256)
