"""Whatever a quantized checkpoint's description and tensors hold, loading gives a ValueError or a model that runs."""

import json
import os
import random
from functools import partial

import pytest
import torch
from support.loaded import LOADERS, logits, new_language_model
from support.machine import thorough_case
from support.mutations import mutated, outcomes, spoiled
from support.other_formats import edit_tensors, packed_llama, save_fp8, save_gpt_oss, save_packed_file
from support.tiny_models import edit_json, saved

from octile.runtime.files import MOST_JSON_BYTES

SEEDS = range(40)
INDEX = "model.safetensors.index.json"


def save_with_rules(folder):
    save_packed_file("gptq", folder)
    description = json.loads((folder / "config.json").read_text())["quantization_config"]
    rules = {r"-:.*lm_head": {}, r"+:.*mlp": {"bits": 4}}
    edit_json(folder / "config.json", quantization_config=description | {"dynamic": rules})


def save_compressed(name, folder):
    compressed = pytest.importorskip("support.compressed")
    compressed.save_weight_only(packed_llama().float(), {"Linear": compressed.WEIGHT_ONLY[name]}, folder)


WRITERS = {
    "awq": partial(save_packed_file, "awq"),
    "gptq with rules": save_with_rules,
    "gptq in act-order": partial(save_packed_file, "gptq-act-order"),
    "fp8": lambda folder: save_fp8(new_language_model(num_hidden_layers=1), folder),
    "gpt-oss": lambda folder: save_gpt_oss(new_language_model("gpt_oss"), folder),
    **{name: partial(save_compressed, name) for name in ("int4 with zero points", "mxfp4", "nvfp4")},
}
each_format_and_loader = pytest.mark.parametrize(
    ("format", "loader"),
    [
        (format, loader) if (format, loader) == ("awq", "Decoder") else thorough_case(format, loader)
        for format in WRITERS
        for loader in LOADERS
    ],
)
pytestmark = pytest.mark.filterwarnings("ignore")


def run(loader, folder):
    model = LOADERS[loader](folder, device="cpu")
    try:
        assert logits(model).isfinite().all()
    except ValueError as error:
        pytest.fail(f"the model loaded, and then raised {error!r}")
    return "ran"


@each_format_and_loader
def test_description(tmp_path, format, loader):
    WRITERS[format](tmp_path)
    sound = json.loads((tmp_path / "config.json").read_text())["quantization_config"]

    def read(seed):
        edit_json(tmp_path / "config.json", quantization_config=mutated(random.Random(seed), sound))
        return run(loader, tmp_path)

    assert outcomes(read, SEEDS) - {"ran"} == {"refused"}


CHANGES = [
    *(lambda x: x[:0], lambda x: x[1:], lambda x: x[..., :1], lambda x: x[None], lambda x: x.transpose(0, -1)),
    *(lambda x: x.flatten()[0], lambda x: torch.cat((x, x)), torch.zeros_like),
    *(partial(torch.Tensor.to, dtype=dtype) for dtype in (torch.bool, torch.int8, torch.int64, torch.float64)),
    *(lambda x: (-x.double()).to(x.dtype), lambda x: (x.double() + 100 * (not x.is_floating_point())).to(x.dtype)),
]


def with_one_changed(rng, tensors):
    """One of the layers' tensors is dropped, takes another's values, or has another shape, dtype or sign."""
    name, other = rng.sample(sorted(name for name in tensors if "_proj" in name), 2)
    tensor = torch.atleast_1d(tensors.pop(name))
    if change := rng.choice([*CHANGES, None, lambda _: tensors[other]]):
        tensors[name] = change(tensor).clone(memory_format=torch.contiguous_format)
    return tensors


@each_format_and_loader
def test_tensors(tmp_path, format, loader):
    WRITERS[format](tmp_path)
    sound = (path := tmp_path / "model.safetensors").read_bytes()

    def read(seed):
        path.unlink()  # an earlier model may still map it
        path.write_bytes(sound)
        edit_tensors(tmp_path, partial(with_one_changed, random.Random(seed)))
        return run(loader, tmp_path)

    assert outcomes(read, SEEDS) == {"ran", "refused"}


@pytest.fixture
def sharded(tmp_path):
    saved(packed_llama(), tmp_path).joinpath("model.safetensors").unlink()
    packed_llama().save_pretrained(tmp_path, max_shard_size="40KB")
    return tmp_path


def test_index_of_shards(sharded):
    sound = (sharded / INDEX).read_bytes()

    def read(seed):
        (sharded / INDEX).write_bytes(spoiled(seed, sound))
        return run("Decoder", sharded)

    assert outcomes(read, SEEDS) == {"ran", "refused"}


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("key", ["num_hidden_layers", "num_labels"])
def test_a_huge_count_is_refused_before_anything_is_built(sharded, key, loader):
    edit_json(sharded / "config.json", **{key: 10**8})
    with pytest.raises(ValueError, match=f"{key} is 100000000"):
        LOADERS[loader](sharded, device="cpu")


def test_so_is_one_in_a_part_of_the_model(sharded):
    edit_json(sharded / "config.json", text_config={"n_layer": 10**8})
    with pytest.raises(ValueError, match="n_layer is 100000000"):
        LOADERS["load"](sharded, device="cpu")


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("file", ["config.json", "generation_config.json", INDEX])
def test_a_file_past_the_limit_is_refused_unread(sharded, file, loader):
    os.truncate(sharded / file, MOST_JSON_BYTES + 1)
    with pytest.raises(ValueError, match=f"{file} has .* at most {MOST_JSON_BYTES}"):
        LOADERS[loader](sharded, device="cpu")
