"""Workloads from names, on local configs and a Hub that the test serves."""

import http.server
import json
import socket
import sys
import threading
from pathlib import Path

import huggingface_hub
import pytest
import torch
import torchvision

from lightning_gpuprof import estimate
from lightning_gpuprof.capture.step.autograd_graph import nodes_behind
from lightning_gpuprof.errors import InputError
from lightning_gpuprof.planning.named_models import workload_of
from tests.support.training import flops

WIDTH, INNER, VOCABULARY = 16, 24, 50
LAYER = {"hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = LAYER | {"vocab_size": VOCABULARY, "max_position_embeddings": 32}
IMAGE = LAYER | {"image_size": 8, "patch_size": 4}
LLAMA = TEXT | {"model_type": "llama"}
SEQ2SEQ = {
    "d_model": WIDTH,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
}
UNET = {"_class_name": "UNet2DConditionModel", "sample_size": 4, "block_out_channels": [32], "layers_per_block": 1}
UNET |= {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "cross_attention_dim": 8}


def saved(config, file="config.json"):
    path = Path("model", file)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(config if isinstance(config, str) else json.dumps(config))
    return "model"


def estimated(workload, batch=2):
    return estimate(workload.model, lambda: workload.step(batch), workload.optimizer).to_dict()


@pytest.mark.parametrize(
    ("config", "kind", "sample", "notes"),
    [
        (TEXT | {"model_type": "bert"}, "BertForMaskedLM", "32 tokens", []),
        (
            TEXT | {"model_type": "roberta", "architectures": ["RobertaModel"]},
            "RobertaModel",
            "30 tokens",
            ["stand_in_loss"],
        ),
        (
            LLAMA | {"architectures": ["LlamaForSequenceClassification"]},
            "LlamaForSequenceClassification",
            "32 tokens",
            [],
        ),
        (
            {"model_type": "t5", "d_model": WIDTH, "num_layers": 1, "n_positions": 9},
            "T5ForConditionalGeneration",
            "9 tokens in and 9 out",
            [],
        ),
        (IMAGE | {"model_type": "vit"}, "ViTForImageClassification", "3x8x8", []),
        ({"model_type": "clip", "text_config": TEXT, "vision_config": IMAGE}, "CLIPModel", "3x8x8 and 32 tokens", []),
        (SEQ2SEQ | {"model_type": "whisper"}, "WhisperForConditionalGeneration", "80x3000 and 448 tokens", []),
        (
            {"model_type": "llava", "text_config": LLAMA, "vision_config": IMAGE},
            "LlavaForConditionalGeneration",
            "32 tokens",
            ["text_only"],
        ),
        (UNET, "UNet2DConditionModel", "4x4x4 and 77 tokens", ["denoiser_only"]),
    ],
)
def test_each_kind_of_config_trains(config, kind, sample, notes, capfd, caplog):
    workload = workload_of(saved(config))
    assert (type(workload.model).__name__, workload.sample) == (kind, sample)
    assert [note.id for note in workload.notes] == notes
    forward, backward, _ = flops(estimated(workload))
    assert backward > forward > 0
    assert capfd.readouterr() == ("", "") and not caplog.records


def test_a_language_model_is_tied_plain_and_without_a_cache():
    config = LLAMA | {"tie_word_embeddings": True, "dtype": "bfloat16", "attn_implementation": "someone/kernels"}
    model = workload_of(saved(config, "small.json") + "/small.json").model
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert {(each.dtype, each.device.type) for each in model.parameters()} == {(torch.float32, "meta")}
    assert model.training and not model.config.use_cache and model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_was_saved_on_windows(encoding):
    Path("config.json").write_text(json.dumps(LLAMA, indent=2), encoding=encoding, newline="\r\n")
    assert workload_of("config.json").model.config.hidden_size == LLAMA["hidden_size"]


def test_a_long_context_is_planned_at_2048_tokens():
    assert workload_of(saved(LLAMA | {"max_position_embeddings": 131072})).sample == "2,048 tokens"


def test_a_batch_of_billions_of_tokens_is_only_counted():
    batch, tokens = 2**28, 64  # past the config's 32 positions, which are rotary
    summary = estimated(workload_of(saved(LLAMA), tokens=tokens), batch)
    (head,) = (layer for layer in summary["layers"] if layer["name"] == "lm_head")
    assert head["forward"]["flops"] == 2 * batch * tokens * WIDTH * VOCABULARY


def test_torchvision_gives_the_flops_that_it_publishes():
    workload = workload_of("torchvision:alexnet")
    multiply_adds = torchvision.models.AlexNet_Weights.DEFAULT.meta["_ops"] * 1e9
    assert flops(estimated(workload, 1))[0] == pytest.approx(2 * multiply_adds, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "sample"),
    [
        ("torchvision:regnet_x_400mf", "3x224x224"),
        ("torchvision:fcn_resnet50", "3x520x520"),
        ("torchvision:r3d_18", "3x16x112x112"),
        ("timm:test_vit", "3x160x160"),
    ],
)
def test_vision_models_have_their_own_size_and_no_weights(name, sample):
    workload = workload_of(name)
    assert workload.sample == sample and all(each.is_meta for each in workload.model.parameters())


def test_an_input_that_the_model_cannot_take_is_explained_by_the_command():
    with pytest.raises(InputError, match=r"^torchvision:alexnet fails on a batch of 2 with samples of 3x8x8 \(Runt"):
        estimated(workload_of("torchvision:alexnet", shape=(3, 8, 8)))


def test_auxiliary_heads_train():
    workload = workload_of("torchvision:googlenet", shape=(3, 64, 64))
    with torch.device("meta"):
        loss = workload.step(2)
    trained = {node.variable for node in nodes_behind([loss]) if hasattr(node, "variable")}
    assert trained == set(workload.model.parameters())


@pytest.mark.parametrize(("name", "shape"), [("timm:test_vit", (1, 32, 48)), ("model", (3, 16, 16))])
def test_a_transformer_takes_another_size_of_image(name, shape):
    saved(IMAGE | {"model_type": "vit"})
    assert estimated(workload_of(name, shape=shape))["input_shapes"] == [[2, *shape]]


@pytest.mark.parametrize(
    ("config", "asked", "message"),
    [
        (TEXT | {"model_type": "bert"}, {"tokens": 33}, "positions for 32 tokens. Give --tokens 32 or less"),
        (TEXT | {"model_type": "gptj", "rotary_dim": 4}, {"tokens": 33}, "positions for 32 tokens"),
        (LLAMA, {"shape": (3, 8, 8)}, "In place of --input, give --tokens N"),
        (LLAMA, {"tokens": 0}, "--tokens must be 1 or more"),
        (IMAGE | {"model_type": "vit"}, {"tokens": 8}, "In place of --tokens, give --input 3x8x8"),
        (IMAGE | {"model_type": "vit"}, {"shape": (8, 8)}, "like --input 3x8x8"),
        (LLAMA | {"quantization_config": {"quant_method": "awq"}}, {}, "is quantized.*--methods qlora"),
        ({"peft_type": "LORA", "base_model_name_or_path": "a/b", "r": 8}, {}, "Plan a/b with --methods lora:8"),
        ({"model_type": "llama9"}, {}, "no model of the type 'llama9'.*--upgrade transformers"),
        (TEXT, {}, "has no model_type"),
        (LLAMA | {"hidden_size": "wide"}, {}, "cannot be built from its config.*hidden_size"),
        ("{", {}, "cannot be read as a config"),
        ("[]", {}, "is no config"),
        ({"_class_name": "AutoencoderKL"}, {}, "plan a script"),
    ],
)
def test_a_config_that_cannot_be_planned_gets_one_line(config, asked, message):
    with pytest.raises(InputError, match=message) as error:
        workload_of(saved(config), **asked)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("timm:resnet_50", "Did you mean resnet50"),
        ("torchvision:mobilenetv2", "Did you mean mobilenet_v2"),
        ("torchvision:ssd300_vgg16", "cannot be planned by name"),
        ("./missing", "does not exist"),
        (".", "has no config.json"),
        ("tim:resnet50", "no file, folder or Hugging Face id"),
    ],
)
def test_a_wrong_name(name, message):
    with pytest.raises(InputError, match=message):
        workload_of(name)


@pytest.mark.parametrize(("name", "package"), [("timm:resnet50", "timm"), ("model", "transformers")])
def test_a_missing_package(name, package, monkeypatch):
    saved(LLAMA)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(InputError, match=f"Run: pip install {package}$"):
        workload_of(name)


def test_a_models_own_code_runs_only_when_it_is_trusted(monkeypatch, tmp_path):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("a prompt"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    code = """
import transformers
open("ran", "w").close()
class OwnConfig(transformers.LlamaConfig):
    model_type = "own"
class OwnForCausalLM(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""
    saved(code, "own.py")
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    assert type(workload_of(saved(LLAMA | {"auto_map": auto_map})).model).__name__ == "LlamaForCausalLM"
    with pytest.raises(InputError, match="--trust-remote-code"):
        workload_of(saved(TEXT | {"model_type": "own", "auto_map": auto_map}))
    assert not Path("ran").exists()
    assert type(workload_of("model/config.json", trust_remote_code=True).model).__name__ == "OwnForCausalLM"


HUB_FILES = {
    "/open/llama/resolve/main/config.json": LLAMA,
    "/open/timm/resolve/main/config.json": {"architecture": "test_resnet", "num_classes": 7},
    "/open/adapter/resolve/main/adapter_config.json": {"peft_type": "LORA"},
}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.add(self.path.rpartition("/")[2])
        body = json.dumps(HUB_FILES.get(self.path, {})).encode()
        status, code = {"open": (404, "EntryNotFound"), "gated": (401, "GatedRepo")}.get(
            self.path.split("/")[1], (404, "RepoNotFound")
        )
        self.send_response(200 if self.path in HUB_FILES else status)
        headers = {"X-Error-Code": code, "X-Repo-Commit": "a" * 40, "ETag": "b" * 40, "Content-Length": len(body)}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked = set()
        url = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        settings = {
            "HUGGINGFACE_CO_URL_TEMPLATE": url,
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
        }
        for name, value in (settings | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_only_the_config_is_fetched(hub, capfd):
    assert workload_of("open/llama").sample == "32 tokens"
    assert workload_of("timm:hf-hub:open/timm").model.fc.out_features == 7
    assert hub.asked == {"config.json"} and capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gated/llama", "is gated.*hf auth login"),
        ("nobody/llama", "no public model"),
        ("open/empty", "has no config.json"),
        ("open/adapter", "is an adapter"),
        ("timm:hf-hub:open/llama", "no model of timm's"),
    ],
)
def test_a_repository_that_gives_no_model(hub, name, message):
    with pytest.raises(InputError, match=message):
        workload_of(name)


def test_without_the_hub_the_cache_serves_and_nothing_is_tried_again(hub, monkeypatch):
    workload_of("open/llama")
    hub.shutdown()
    hub.socket.shutdown(socket.SHUT_RDWR)
    monkeypatch.setattr("time.sleep", lambda _: pytest.fail("it waits to try again"))
    assert workload_of("open/llama").sample == "32 tokens"
    with pytest.raises(InputError, match=r"cannot fetch the config of open/other.*the connection"):
        workload_of("open/other")
