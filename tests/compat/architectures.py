"""Any architecture of the installed transformers, shrunk, and compared with its own eager attention or experts."""

import contextlib
import copy
import inspect
import warnings

import torch
from support.machine import DEVICE
from tiny_models import padding_mask, tokens, transformers

import octile
from octile.compat.transformers import register
from octile.models import load

EQUAL, OWN_ATTENTION, REFUSED, NOT_TINY = "equal on Octile", "equal without Octile", "refused", "cannot be built tiny"
MOST_VALUES = 30_000_000

_AUTO = transformers.models.auto.modeling_auto
_CLASS_NAMES = {
    **_AUTO.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    **_AUTO.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    **_AUTO.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    **_AUTO.MODEL_MAPPING_NAMES,
}
# These fetch another model's config or weights as they are built.
_NEEDS_THE_HUB = ("edgetam", "timm", "pe_audio_video", "pe_video")
ARCHITECTURES = sorted(kind for kind in _CLASS_NAMES if not kind.startswith(_NEEDS_THE_HUB))

_DEPTHS = "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers depth"
_LIMITS = {
    name: limit
    for limit, names in {
        64: "hidden_size d_model n_embd embed_dim dim emb_dim embedding_size hidden_dim word_embed_proj_dim "
        "attention_hidden_size out_hidden_size cross_attention_hidden_size encoder_hidden_size image_size",
        32: "intermediate_size moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size d_ff "
        "ffn_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size n_inner intermediate_size_mlp mlp_dim dim_ff "
        "expert_ffn_hidden_size dense_intermediate_size q_lora_rank kv_lora_rank o_lora_rank",
        4: "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads "
        "attention_heads num_experts num_local_experts n_routed_experts moe_num_experts index_n_heads zero_expert_num "
        "linear_num_key_heads linear_num_value_heads linear_num_heads",
        5: "sliding_window attention_chunk_size local_attention window_size",
        2: "index_kpool num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts o_groups",
        1: "n_group num_expert_group num_group topk_group first_k_dense_replace",
        0: "num_kv_shared_layers",
        16: "rotary_dim mamba_chunk_size chunk_size mamba_d_state state_size ssm_state_size "
        "linear_head_dim linear_key_head_dim linear_value_head_dim",
        8: "index_topk",
        500: "vocab_size vocab_size_per_layer_input encoder_vocab_size decoder_vocab_size src_vocab_size "
        "tgt_vocab_size entity_vocab_size",
    }.items()
    for name in names.split()
}
# Some default configs leave these unset, although their models need them.
_IF_UNSET = {
    "head_dim": 16,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "vocab_size": 500,
    "pad_token_id": 0,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
    "sliding_window": 5,
    "vocabulary_map": {"<image>": 499},
}
_HEADS = ("num_attention_heads", "num_heads", "n_head")
_WIDTHS = (*_HEADS, "hidden_size", "d_model", "embed_dim", "hidden_dim", "dim", "image_size", "window_size")
# No one rule suits every config, so these are tried in turn.
_ATTEMPTS = (
    {},
    {"fill": True},
    {"whole_heads": True},  # multimodal RoPE, for one, divides a head into sections of fixed sizes
    {"drop_layers": False},
    {"kept": ("window_size", "image_size", "hidden_dim", "num_heads", "embed_dim")},
    {"kept": _WIDTHS},
)
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}, "head_dim": 16}
_OVERRIDES = {
    "glm4v_text": _MROPE,
    "glm_image_text": _MROPE,
    "hunyuan_vl_text": _MROPE,
    "glm4v_moe_text": _MROPE | {"head_dim": 32},
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"]},
    "bailing_hybrid": {"head_dim": 16},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64},
    },
    "helium": {"head_dim": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "recurrent_gemma": {"num_hidden_layers": 3, "lru_width": 64, "head_dim": 16},
    "xmod": {"default_language": "en_XX"},
}


def _shrunk(values, fill=False, whole_heads=False, drop_layers=True, kept=()):
    """Shrink a config's dict, and the dicts of its sub-configs."""
    small = dict(values)
    for name, value in values.items():
        if isinstance(value, dict):
            small[name] = _shrunk(value, fill, whole_heads, drop_layers, kept)
        elif type(value) is int and name in _LIMITS and name not in kept:
            small[name] = min(value, _LIMITS[name])
        elif type(value) is int and str(name).endswith(("token_id", "token_index")) and value >= 500:
            small[name] = 100 + value % 400
        elif value is None and fill:
            small[name] = _IF_UNSET.get(name)
    heads, kv_heads = values.get("num_attention_heads"), values.get("num_key_value_heads")
    if type(heads) is int and small["num_attention_heads"] < heads:
        if type(kv_heads) is int:
            small["num_key_value_heads"] = 4 if kv_heads == heads else min(kv_heads, 2)
        if whole_heads and type(values.get("hidden_size")) is int:
            small["hidden_size"] = values["hidden_size"] // heads * 4
    return _with_few_layers(small) if drop_layers else small


def _with_few_layers(values):
    """Keep the first two layers, and one of each further type."""
    for name in _DEPTHS.split():
        if type(depth := values.get(name)) is not int or depth <= 2:
            continue
        lists = {key: value for key, value in values.items() if isinstance(value, list) and len(value) == depth}
        kept = sorted({0, 1, *(each.index(entry) for each in lists.values() for entry in each)})[:6]
        values = values | {name: len(kept)} | {key: [each[index] for index in kept] for key, each in lists.items()}
        if own := values.get("per_layer_config"):
            values["per_layer_config"] = {kept.index(int(at)): each for at, each in own.items() if int(at) in kept}
    return values


def _build(kind, values, **implementations):
    name = _CLASS_NAMES[kind]
    model_class = getattr(transformers, name if isinstance(name, str) else name[0])
    config = transformers.CONFIG_MAPPING[kind].from_dict(copy.deepcopy(values))
    torch.manual_seed(0)
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
    return model_class._from_config(config, **options | implementations).eval().requires_grad_(False)


def _randomize(model):
    """Default weights are so small, or zero, that attention to the wrong keys would not show."""
    for weight in model.parameters():
        if weight.ndim > 1 and weight.is_floating_point():
            weight.normal_(std=weight[0].numel() ** -0.5 if weight.ndim != 3 else weight.shape[-1] ** -0.5)
        elif weight.is_floating_point() and weight.numel() and weight.abs().max() < 0.01:
            weight.normal_(std=0.3)


def _media(takes, config):
    """Yield images, videos, sounds and time series, in each shape that some family of models takes."""
    vision = getattr(config, "vision_config", None) or config
    size = getattr(vision, "image_size", None) or 64
    image = (getattr(vision, "num_channels", 3), *((size, size) if isinstance(size, int) else size[-2:]))
    encoder = getattr(config, "encoder_config", None) or config
    bins = getattr(encoder, "num_mel_bins", None) or getattr(config, "feature_projection_input_dim", 80)
    frames = getattr(config, "num_frames", None) or 2
    shapes = {
        "pixel_values": [(3, *image), (1, frames, *image)] if max(image) <= 256 else [],
        "pixel_values_videos": [(1, frames, *image)] if max(image) <= 256 else [],
        "input_values": [(3, 4000), (3, 1, 4000)],
        "input_features": [(3, 64, bins), (3, bins, 2 * getattr(config, "max_source_positions", 32))],
        "past_values": [(3, getattr(config, "context_length", None) or 32, 1)],
    }
    if "grid_thw" in takes and type(patch := getattr(config, "patch_size", None)) is int:
        grid = torch.tensor([[1, 4, 4], [1, 4, 8]], device=DEVICE)
        for shape in ((48, 3 * getattr(config, "temporal_patch_size", 1) * patch**2), (48, 3, patch, patch)):
            yield {next(iter(takes)): torch.randn(shape, device=DEVICE), "grid_thw": grid}
    for name in shapes.keys() & takes.keys():
        yield from ({name: torch.randn(shape, device=DEVICE)} for shape in shapes[name])


def _candidate_inputs(model):
    """Yield inputs that the model might take, the richest first."""
    takes = inspect.signature(model.forward).parameters
    media = sorted(_media(takes, model.config), key=list)
    decoder = {"decoder_input_ids": tokens(7)} if "decoder_input_ids" in takes else {}
    if "input_ids" in takes:
        ids, end = tokens(), getattr(getattr(model.config, "text_config", None), "eos_token_id", None)
        ids[:, -1] = end if type(end) is int and end > 2 else 50  # CLIP pools the end token, or else the highest
        text = {"input_ids": ids} | decoder | ({"qformer_input_ids": ids} if "qformer_input_ids" in takes else {})
        yield from (text | each for each in [*media, {}])
    yield from (each | decoder for each in media)


def _floats(output):
    if isinstance(output, torch.Tensor):
        return [output] if output.is_floating_point() and output.numel() else []
    values = output.values() if isinstance(output, dict) else output if isinstance(output, (tuple, list)) else ()
    return [tensor for value in values for tensor in _floats(value)]


def _run(model, inputs, padding, step):
    """Return the first output's rows for real tokens. With `step`, the last token goes alone, over a cache."""
    torch.manual_seed(0)  # some models draw noise even in inference
    inputs, mask = dict(inputs), padding_mask(padding)
    if mask is not None and model.config.model_type == "diffusion_gemma":  # its decoder reads the encoder's cache
        inputs["decoder_attention_mask"] = torch.cat([mask, torch.ones_like(inputs["decoder_input_ids"])], dim=1)
    if step:
        ids = inputs["input_ids"]
        last = {name: inputs[name] for name in inputs if name.startswith("decoder_")}
        output = model(input_ids=ids[:, :-1], attention_mask=mask[:, :-1], use_cache=True)
        name = next(name for name in ("cache", "past_key_values") if name in output)
        return _floats(
            model(input_ids=ids[:, -1:], attention_mask=mask, use_cache=True, **last, **{name: output[name]})
        )[0]
    if mask is not None and "input_ids" not in inputs:
        samples = inputs["input_values" if "input_values" in inputs else "input_features"].shape[1]
        shares = {"full": [[1], [1], [1]], "right": [[1], [0.8], [0.6]]}[padding]  # sound is never padded on the left
        mask = (torch.arange(samples) < samples * torch.tensor(shares)).long().to(DEVICE)
    output = _floats(model(**inputs, **({} if mask is None else {"attention_mask": mask})))[0]
    return output[mask.bool()] if mask is not None and output.shape[:2] == mask.shape else output


def _eager_results(model, inputs):
    """Return the result of each case that eager attention itself can run. It must run the unpadded one."""
    results = {("none", False): _run(model, inputs, "none", False)}
    assert results["none", False].isfinite().all()
    for case in (("full", False), ("right", False), ("left", False), ("left", True)):
        with contextlib.suppress(Exception):
            if (result := _run(model, inputs, *case)).isfinite().all():
                results[case] = result
    return results


def _tiny(kind):
    """Return a config's values, its eager model, inputs and their results; or None."""
    tried = []
    for attempt in _ATTEMPTS:
        with contextlib.suppress(Exception):
            values = _shrunk(transformers.CONFIG_MAPPING[kind]().to_dict(), **attempt) | _OVERRIDES.get(kind, {})
            if values in tried:
                continue
            tried.append(values)
            with torch.device("meta"):
                sketch = _build(kind, values)
            if sum(each.numel() for each in (*sketch.parameters(), *sketch.buffers())) > MOST_VALUES:
                continue
            if not (candidates := list(_candidate_inputs(sketch))):
                continue
            eager = _build(kind, values).to(DEVICE)
            _randomize(eager)
            for inputs in candidates:
                with contextlib.suppress(Exception):
                    return values, eager, inputs, _eager_results(eager, inputs)
    return None


@torch.no_grad()
def verdict(kind, option="attn_implementation"):
    """Return how an architecture fares. A wrong result raises, as does any error but a refusal by name."""
    register()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if (tiny := _tiny(kind)) is None:
            return NOT_TINY
        values, eager, inputs, results = tiny
        ours = _build(kind, values, **{option: "octile"}).to(DEVICE)
        ours.load_state_dict(eager.state_dict())
        refused = False
        with octile.trace() as calls:
            for case, expected in results.items():
                try:
                    actual = _run(ours, inputs, *case)
                except ValueError as error:
                    if f'{option}="octile" does not support' not in str(error):
                        raise
                    refused = True
                else:
                    error = ((actual - expected).abs().max() / expected.abs().max().clamp(min=1e-30)).item()
                    assert error < 1e-3, f"{kind} is off by {error:.2g} of its largest value in the case {case}"
    return REFUSED if refused else EQUAL if calls else OWN_ATTENTION


@torch.no_grad()
def loaded_verdict(kind, folder):
    """Return how an architecture fares under `load` in int8. A wrong result raises, also after saving and loading."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if (tiny := _tiny(kind)) is None:
            return NOT_TINY
        _, eager, inputs, results = tiny
        try:
            eager.save_pretrained(folder / "float")
            again = type(eager).from_pretrained(folder / "float", attn_implementation="eager").to(DEVICE)
            torch.testing.assert_close(_run(again, inputs, "none", False), results["none", False], atol=1e-3, rtol=0)
        except Exception:  # transformers itself cannot load what it saved of this config
            return NOT_TINY
        try:
            ours = load(folder / "float", weights="int8")
            actual, expected = _run(ours, inputs, "none", False).float(), results["none", False]
        except ValueError as error:
            if not any(words in str(error) for words in ("would quantize no layer", '="octile" does not support')):
                raise
            return REFUSED
        error = ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median().item()
        assert error < 0.2, f"{kind} is off by {error:.2g} in its median row"
        ours.save_pretrained(folder / "int8")
        assert torch.equal(_run(load(folder / "int8"), inputs, "none", False).float(), actual)
    return EQUAL
