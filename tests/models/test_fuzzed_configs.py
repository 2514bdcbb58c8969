"""Whatever a checkpoint's config.json holds, loading gives a model or a ValueError."""

import pytest
from support.mutations import outcomes, spoiled
from support.tiny_models import new_decoder, new_encoder, saved

from octile.models import Decoder, Encoder


@pytest.mark.parametrize(("kind", "new_model"), [(Decoder, new_decoder), (Encoder, new_encoder)])
def test_config_of_a_quantized_model(tmp_path, kind, new_model):
    folder = tmp_path / "int8"
    kind.from_pretrained(saved(new_model(), tmp_path / "float"), weights="int8", device="cpu").save_pretrained(folder)
    sound = (folder / "config.json").read_bytes()

    def load(seed):
        # That many layers or positions are valid, and would fill the memory.
        (folder / "config.json").write_bytes(spoiled(seed, sound).replace(b"%d" % 2**31, b"7"))
        return type(kind.from_pretrained(folder, device="cpu"))

    assert outcomes(load, range(80)) == {kind, "refused"}
