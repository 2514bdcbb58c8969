"""Tiny random models in folders, and transformers' own results for them."""

import functools
import json
import random

import pytest
import torch

from octile.models._sampling import Sampling
from support.machine import HAS_GPU

transformers = pytest.importorskip("transformers")

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WORDS = [*SPECIAL, "cat", "dog", "sofa", "the", *(f"w{number}" for number in range(55))]
MAX_TOKENS = 48

# Every model has these sizes, so that a GPU compiles few kernels for them.
SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "max_position_embeddings": MAX_TOKENS,
    "pad_token_id": 0,
    "initializer_range": 0.05,
}
DECODER_SIZES = {"num_key_value_heads": 2, "head_dim": 64, "bos_token_id": 2, "eos_token_id": None}

FLOAT_ERROR = 0.05 if HAS_GPU else 1e-4  # a GPU runs in 16 bits
ERRORS = {None: FLOAT_ERROR, "int8": 0.1, "fp8": 0.25}


def texts(*lengths, seed=0):
    generator = random.Random(seed)
    return [" ".join(generator.choices(WORDS[len(SPECIAL) :], k=length)) for length in lengths]


TEXTS = texts(5, 30, 1, 17)
CALIBRATION = texts(*[40] * 4, seed=1)


def new_model(auto_class, family, **options):
    """transformers would leave every bias at 0 and every norm at 1, which would hide one that is dropped."""
    torch.manual_seed(0)
    model = auto_class.from_config(transformers.AutoConfig.for_model(family, **SIZES | options)).eval()
    for parameter in model.requires_grad_(False).parameters():
        if parameter.ndim == 1:
            parameter += 0.2 * torch.randn_like(parameter)
    return model


def new_encoder(family="bert", **options):
    return new_model(transformers.AutoModel, family, **options)


def new_reranker(family="bert", labels=1):
    return new_model(transformers.AutoModelForSequenceClassification, family, num_labels=labels)


def new_decoder(family="llama", **options):
    return new_model(transformers.AutoModelForCausalLM, family, **DECODER_SIZES | options)


def tokenizer():
    return transformers.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)})


def count_characters(monkeypatch, tokenizer):
    """Return a list that gains the length of each text that a tokenizer of this class is given."""
    lengths, call = [], type(tokenizer).__call__

    def counting(self, texts, **options):
        lengths.extend(map(len, [texts] if isinstance(texts, str) else texts))
        return call(self, texts, **options)

    monkeypatch.setattr(type(tokenizer), "__call__", counting)
    return lengths


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    tokenizer().save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def add_modules(folder, kinds, **pooling):
    """Give a model the files of sentence-transformers."""
    modules = [
        {"path": f"{index}_{kind}" if index else "", "type": f"sentence_transformers.models.{kind}"}
        for index, kind in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    edit_json(folder / "1_Pooling" / "config.json", **pooling)


@torch.no_grad()
def token_vectors(model, text):
    return model.base_model(**tokenizer()(text, return_tensors="pt")).last_hidden_state[0]


def mean_vectors(model, texts=TEXTS):
    return torch.stack([token_vectors(model, text).mean(0) for text in texts])


@torch.no_grad()
def logits_of(model):
    return torch.cat([model(tokenizer()(text, return_tensors="pt").input_ids).logits[0] for text in TEXTS])


def our_logits(decoder):
    """Every token's, from one ragged prefill."""
    return decoder._network._logits(decoder._network.prefill(decoder._tokenize(TEXTS)).hidden)


def new_tokens(decoder, prompts, count, **sampling):
    """Each prompt's next tokens, whatever ends a text."""
    return next(decoder._network.new_tokens(prompts, count, Sampling(decoder.device, **sampling), count))


def error(actual, expected):
    """The worst row's relative error."""
    assert actual.shape == expected.shape
    actual, expected = actual.cpu().float(), expected.cpu().float()
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()


@functools.cache
def _hub_failure():
    import huggingface_hub

    url = huggingface_hub.hf_hub_url("sentence-transformers/all-MiniLM-L6-v2", "config.json")
    try:  # one request, where loading a model would retry for a long time
        huggingface_hub.get_hf_file_metadata(url, timeout=5)
    except Exception as failure:
        return failure


def require_hub():
    if failure := _hub_failure():
        pytest.skip(f"cannot reach the Hugging Face hub: {failure}")
