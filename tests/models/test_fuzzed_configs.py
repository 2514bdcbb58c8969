"""Whatever a checkpoint's config.json holds, loading gives a ValueError, or a model with finite results."""

import json
import math

import pytest
from support.loaded import LOADERS, MIXTURES, new_language_model
from support.mutations import spoiled
from support.other_formats import save_packed_file
from support.tiny_models import new_decoder, new_encoder, saved, texts

from octile.models import Decoder, Encoder

TEXT, SEEDS = texts(1), range(80)
FAMILIES = {"llama": Decoder, "mistral": Decoder, "qwen2": Decoder, "bert": Encoder, "roberta": Encoder}
SIZES = (
    "hidden_size",
    "intermediate_size",
    "vocab_size",
    "num_attention_heads",
    "num_hidden_layers",
    "max_position_embeddings",
)
NOT_SIZES, NOT_POSITIVE = (0, -1, 2**31, True, 0.5), (math.nan, math.inf, -1.0, False, "x")
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 24}


def new_checkpoint(family, folder):
    return saved((new_decoder if FAMILIES[family] is Decoder else new_encoder)(family), folder)


@pytest.fixture(scope="module")
def load_with(tmp_path_factory):
    folders = {family: new_checkpoint(family, tmp_path_factory.mktemp(family)) for family in FAMILIES}
    sound = {family: json.loads((folder / "config.json").read_text()) for family, folder in folders.items()}

    def load(family, **changes):
        (folders[family] / "generation_config.json").unlink(missing_ok=True)
        (folders[family] / "config.json").write_text(json.dumps(sound[family] | changes))
        return FAMILIES[family].from_pretrained(folders[family], device="cpu")

    return load


def assert_runs(model):
    if isinstance(model, Encoder):
        assert model.encode(TEXT).isfinite().all()
    elif model.max_tokens > 4:
        assert math.isfinite(model.perplexity(TEXT[0], window=3))
        assert len(model.generate(TEXT, max_new_tokens=2)) == 1


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_config_of_a_quantized_model(tmp_path, family):
    kind, folder, loaded = FAMILIES[family], tmp_path / "int8", 0
    kind.from_pretrained(new_checkpoint(family, tmp_path / "float"), weights="int8", device="cpu").save_pretrained(
        folder
    )
    sound = (folder / "config.json").read_bytes()
    for seed in SEEDS:
        (folder / "config.json").write_bytes(spoiled(seed, sound))
        try:
            model = kind.from_pretrained(folder, device="cpu")
        except ValueError:
            continue
        assert_runs(model)
        loaded += 1
    assert 0 < loaded < len(SEEDS)


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("loader", LOADERS.values(), ids=LOADERS)
@pytest.mark.parametrize("family", [*MIXTURES, "gptq-act-order"])
def test_config_of_a_model_in_4_bits(tmp_path, family, loader):
    folder, loaded = tmp_path / "rounded", 0
    if family in MIXTURES:
        floats = saved(new_language_model(family, num_hidden_layers=1), tmp_path / "float")
        Decoder.from_pretrained(floats, weights="int4", device="cpu").save_pretrained(folder)
    else:
        save_packed_file(family, folder)
    sound = (folder / "config.json").read_bytes()
    for seed in SEEDS:
        (folder / "config.json").write_bytes(spoiled(seed, sound))
        try:
            model = loader(folder, device="cpu")
        except ValueError:
            continue
        loaded += 1
        if isinstance(model, Decoder):  # what transformers' own code makes of a config is its own affair
            assert_runs(model)
    assert 0 < loaded < len(SEEDS)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_sound_configs_run(load_with, family):
    assert_runs(load_with(family))


@pytest.mark.parametrize(
    ("family", "key", "values"),
    [
        *((family, key, NOT_SIZES) for family in ("qwen2", "bert") for key in SIZES),
        *((family, "num_hidden_layers", (1, 3)) for family in ("llama", "qwen2", "bert")),
        ("llama", "num_key_value_heads", (*NOT_SIZES, 3, 8)),
        ("llama", "head_dim", (*NOT_SIZES, 63)),
        ("llama", "rms_norm_eps", NOT_POSITIVE),
        ("llama", "eos_token_id", (-1, 2**64, [3, -1])),
        ("mistral", "sliding_window", (0, -1, 2**64)),
        ("bert", "layer_norm_eps", NOT_POSITIVE),
        ("bert", "num_attention_heads", (3, 512)),
        ("bert", "type_vocab_size", NOT_SIZES),
        ("bert", "num_labels", NOT_SIZES),
        ("roberta", "pad_token_id", (None, -2, 47)),
    ],
)
def test_numbers_are_refused_by_name(load_with, family, key, values):
    for value in values:
        with pytest.raises(ValueError, match=key):
            load_with(family, **{key: value})


@pytest.mark.parametrize("value", [*NOT_POSITIVE, 0, 1e300])
def test_rotary_numbers_are_refused_by_name(load_with, value):
    for changes in ({"rope_parameters": {"rope_theta": value}}, {"rope_parameters": None, "rope_theta": value}):
        with pytest.raises(ValueError, match="rope_theta"):
            load_with("llama", **changes)
    for key in ("factor", "attention_factor") if value != "x" else ():  # transformers compares them, and raises first
        with pytest.raises(ValueError, match=rf"rope_parameters\.{key}"):
            load_with("llama", rope_parameters=YARN | {key: value})
