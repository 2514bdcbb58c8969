"""Models that several threads call at once."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.tiny_models import MAX_TOKENS, TEXTS, new_decoder, new_encoder, saved, texts

from octile.models import Decoder, Encoder

THREADS = 4


@pytest.mark.filterwarnings("ignore:cutting")
def test_no_thread_takes_anothers_truncation(monkeypatch, tmp_path):
    encoder = Encoder.from_pretrained(saved(new_encoder(), tmp_path), device="cpu")
    configure = encoder.tokenizer.set_truncation_and_padding

    def configure_and_yield(*arguments, **keywords):
        configure(*arguments, **keywords)
        time.sleep(0.002)

    monkeypatch.setattr(encoder.tokenizer, "set_truncation_and_padding", configure_and_yield)
    with ThreadPoolExecutor(THREADS) as pool:
        assert {len(row.ids) for (row,) in pool.map(encoder._tokenize, [texts(100)] * 40)} == {MAX_TOKENS}


@pytest.mark.gpu
@pytest.mark.parametrize("own_streams", [False, True])
@pytest.mark.parametrize("bits", [None, "int8"])
def test_generation_beside_other_work(tmp_path, bits, own_streams):
    folder = saved(new_decoder(), tmp_path / "llama")
    first, second = (Decoder.from_pretrained(folder, weights=bits, kv=bits) for _ in range(2))
    encoder = Encoder.from_pretrained(saved(new_encoder(), tmp_path / "bert"), weights=bits)
    jobs = [
        lambda: first.generate(TEXTS, max_new_tokens=12),
        lambda: first.generate(TEXTS[:2], max_new_tokens=9),
        lambda: second.generate(TEXTS[3], max_new_tokens=14),
        lambda: len(first.generate(TEXTS, max_new_tokens=12, temperature=1.0)),
        lambda: first.perplexity(TEXTS[1], window=16),
        lambda: encoder.encode(TEXTS).tolist(),
    ]
    expected = [job() for job in jobs]
    torch.cuda.synchronize()

    def start():
        if own_streams:
            torch.cuda.set_stream(torch.cuda.Stream())

    with ThreadPoolExecutor(THREADS, initializer=start) as pool:
        assert list(pool.map(lambda job: job(), jobs * 12)) == expected * 12
