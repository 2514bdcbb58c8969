"""What `generate` and `stream` take: kinds of prompts, sampling and stop strings."""

import pytest
import torch
from support.machine import DEVICE
from support.tiny_models import TEXTS, WORDS, new_decoder, saved, tokenizer, transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from octile import trace
from octile.models import Decoder
from octile.models._continuation import Continuation
from octile.models._sampling import NO_TOKEN, Sampling

TEMPLATE = "[CLS] {% for m in messages %}{{ 'cat' if m.role == 'user' else 'dog' }} {{ m.content }} {% endfor %}[SEP]"
MESSAGES = [{"role": "system", "content": "w1"}, {"role": "user", "content": "w2 w3"}]
SAMPLED = {"max_new_tokens": 10, "temperature": 2.0}


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    decoder = Decoder.from_pretrained(saved(new_decoder(num_hidden_layers=1), tmp_path_factory.mktemp("llama")))
    decoder.tokenizer.chat_template = TEMPLATE
    return decoder


def test_messages_and_ids_equal_the_text_that_they_spell(decoder):
    text = "dog w1 cat w2 w3"
    ids, expected = tokenizer()(text).input_ids, decoder.generate(text, max_new_tokens=5)
    for prompt in (MESSAGES, ids, tuple(ids), torch.tensor(ids), torch.tensor(ids).numpy()):
        assert decoder.generate(prompt, max_new_tokens=5) == expected
    mixed = decoder.generate([MESSAGES, "sofa", ids], max_new_tokens=5)
    assert mixed == decoder.generate([text, "sofa", text], max_new_tokens=5)
    assert len(decoder.generate(torch.tensor([ids, ids]), max_new_tokens=2)) == 2


def test_too_many_ids_keep_their_end(decoder):
    ids = list(range(5, 64))
    with pytest.warns(UserWarning, match=r"cutting prompts\[0\] to the limit of 44"):
        assert decoder.generate(ids, max_new_tokens=4) == decoder.generate(ids[-44:], max_new_tokens=4)


def test_a_seed_repeats_its_draws_and_leaves_pytorchs_generator_alone(decoder):
    first, after = decoder.generate(TEXTS, seed=7, **SAMPLED), torch.rand(3, device=DEVICE)
    torch.manual_seed(0)
    assert torch.equal(torch.rand(3, device=DEVICE), after)
    assert first == decoder.generate(TEXTS, seed=7, **SAMPLED) != decoder.generate(TEXTS, seed=8, **SAMPLED)
    assert decoder.generate(TEXTS, **SAMPLED) != decoder.generate(TEXTS, **SAMPLED)


@pytest.mark.parametrize("options", [{"top_k": 1}, {"top_p": 1e-6}, {"temperature": 1e-300}])
def test_the_narrowest_sampling_is_greedy(decoder, options):
    assert decoder.generate(TEXTS, **SAMPLED | options) == decoder.generate(TEXTS, max_new_tokens=10)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1.0}, [8, 4, 2, 1, 1]),
        ({"temperature": 0.5}, [64, 16, 4, 1, 1]),
        ({"temperature": 1.0, "top_k": 3}, [8, 4, 2, 0, 0]),
        ({"temperature": 1.0, "top_p": 0.7}, [8, 4, 0, 0, 0]),
        ({"temperature": 0.5, "top_p": 0.7}, [1, 0, 0, 0, 0]),  # the temperature comes first
        ({"temperature": 1.0, "top_k": 2, "top_p": 0.6}, [1, 0, 0, 0, 0]),  # and then top_k
    ],
)
def test_draws_follow_the_softmax_of_what_is_kept(options, weights):
    sampling, logits = (
        Sampling(DEVICE, **options),
        torch.tensor([8.0, 4, 2, 1, 1], device=DEVICE).log().repeat(8_000, 1),
    )
    counts = sampling.choose(logits, sampling.draw(torch.empty_like(logits))).bincount(minlength=5).cpu()
    torch.testing.assert_close(counts / 8_000, torch.tensor(weights) / sum(weights), atol=0.02, rtol=0)
    assert [bool(count) for count in counts] == [bool(weight) for weight in weights]


def test_top_p_without_a_temperature_warns(decoder):
    with pytest.warns(UserWarning, match="no effect at temperature 0"):
        decoder.generate("cat", max_new_tokens=1, top_p=0.9)


def test_a_stop_string_ends_each_text_before_it(decoder):
    whole = decoder.generate(TEXTS, seed=0, **SAMPLED)
    stop = " ".join(whole[0].split()[3:5])[1:]  # it starts inside a token, and spans two
    assert decoder.generate(TEXTS, seed=0, stop=["absent", stop], **SAMPLED) == [x.partition(stop)[0] for x in whole]


@pytest.mark.parametrize("options", [{}, {"top_p": 0.9, "stop": "w1"}])
def test_a_stream_is_generate_in_pieces(decoder, options):
    pieces = list(decoder.stream(MESSAGES, seed=3, **SAMPLED | options))
    assert "".join(pieces) == decoder.generate(MESSAGES, seed=3, **SAMPLED | options)
    assert all(pieces)
    assert options or len(pieces) > 5


def test_a_stream_computes_nothing_ahead_and_blocks_no_other_call(decoder):
    expected, stream = decoder.generate("cat", max_new_tokens=9), decoder.stream("cat", max_new_tokens=9)
    with trace() as calls:
        pieces = [next(stream)]
    assert sum(call.name.startswith("gemm") for call in calls) == 5  # one layer's, and the head
    for piece in stream:
        pieces.append(piece)
        assert expected.startswith(decoder.generate("cat", max_new_tokens=3))
    assert "".join(pieces) == expected


@pytest.fixture(scope="module")
def by_byte():
    inner = Tokenizer(models.BPE({x: i for i, x in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner)


@pytest.mark.parametrize(
    ("text", "stops", "expected"),
    [
        ("né 😀!", [], ["n", "é", " ", "😀", "!"]),
        ("a<e<end>b", ["<end>"], ["a", "<e"]),
        ("a<en", ["<end>"], ["a", "<en"]),
        ("xabc", ["abc", "b"], ["x", "a"]),
        ("END", ["END"], []),
    ],
)
def test_no_piece_is_taken_back(by_byte, text, stops, expected):
    ids = by_byte(text).input_ids
    by_token, at_once = (Continuation(by_byte, by_byte("END").input_ids, len(ids), [], stops) for _ in range(2))
    assert [piece for token in ids if (piece := by_token.extend([token]) or by_token.take())] == expected
    at_once.extend(ids)
    assert (at_once.text, at_once.ended, by_token.ended) == ("".join(expected), True, True)


def test_logits_after_a_stop_string_do_not_matter(by_byte):
    continuation = Continuation(by_byte, [0], 9, [], ["."])
    continuation.extend([*by_byte("a.").input_ids, NO_TOKEN])
    assert continuation.text == "a"


@pytest.mark.parametrize(
    ("prompt", "options", "kind", "message"),
    [
        ("cat", {"top_k": 0}, ValueError, "top_k must be a positive int"),
        ("cat", {"top_p": 0}, ValueError, "top_p must be above 0"),
        ("cat", {"top_p": float("nan")}, ValueError, "top_p must be above 0"),
        ("cat", {"seed": -1}, ValueError, "seed must be an int from 0"),
        ("cat", {"seed": 1.5}, TypeError, "seed must be an int"),
        ("cat", {"stop": ["a", ""]}, ValueError, "stop holds an empty string"),
        ("cat", {"stop": [3]}, TypeError, r"stop\[0\] must be a string"),
        ([5, len(WORDS)], {}, ValueError, "holds the token 64, but the model's are from 0 to 63"),
        ([5, -1], {}, ValueError, "holds the token -1"),
        ([5, 1.0], {}, TypeError, "must hold token ids or messages"),
        ([5], {"chat": True}, ValueError, "chat is for texts"),
        (MESSAGES[0], {}, TypeError, "not dict"),
        ([{"content": "cat"}], {}, ValueError, "must be a message with a role and a content"),
        ([{"role": "user", "content": [{"type": "image"}]}], {}, TypeError, "the content of .* must be a string"),
    ],
)
def test_bad_arguments_raise_at_the_call(decoder, prompt, options, kind, message):
    for method in (decoder.generate, decoder.stream):
        with pytest.raises(kind, match=message):
            method(prompt, max_new_tokens=2, **options)


def test_a_stream_takes_one_prompt(decoder):
    with pytest.raises(TypeError, match="generate takes many"):
        decoder.stream(["cat", "dog"])


def test_a_template_that_refuses(monkeypatch, decoder):
    monkeypatch.setattr(decoder.tokenizer, "chat_template", "{{ raise_exception('roles must alternate') }}")
    with pytest.raises(ValueError, match="roles must alternate"):
        decoder.generate(MESSAGES, max_new_tokens=2)
