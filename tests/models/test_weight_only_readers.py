"""The readers of checkpoints that quantize only weights. tests/vllm_plugin has AWQ and GPTQ against vLLM's packers."""

import json

import pytest
import torch
from support.compressed import WEIGHT_ONLY, save_weight_only
from support.tiny_models import new_decoder

from octile.checkpoints.awq import awq_scheme
from octile.checkpoints.compressed_tensors import weight_only_scheme
from octile.checkpoints.gptq import gptq_scheme
from octile.checkpoints.weight_only import check_extents, unpack

safetensors = pytest.importorskip("safetensors.torch")

AWQ = {"bits": 4, "group_size": -1, "zero_point": True, "version": "GEMM"}
GPTQ = {"bits": 4, "group_size": 32, "sym": False}
INT4 = WEIGHT_ONLY["int4"]


@pytest.mark.parametrize("name", WEIGHT_ONLY)
def test_the_weight_is_what_compressed_tensors_decompresses(tmp_path, name):
    model, layer = new_decoder(num_hidden_layers=1, intermediate_size=384), "model.layers.0.mlp.down_proj"
    save_weight_only(model, {"Linear": WEIGHT_ONLY[name]}, tmp_path)
    (group,) = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["config_groups"].values()
    stored = safetensors.load_file(tmp_path / "model.safetensors")
    tensors = {key.removeprefix(f"{layer}."): tensor for key, tensor in stored.items() if key.startswith(layer)}
    scheme = weight_only_scheme(group["weights"], group["format"])
    assert all(tensors[grid.name].shape == grid.shape(256, 384) for grid in scheme.grids)
    theirs = safetensors.load_file(tmp_path / "floats" / "model.safetensors")[f"{layer}.weight"].float()
    tolerance = 2**-7 if name == "nvfp4" else 0  # the package decompresses that in bf16
    torch.testing.assert_close(unpack(scheme, tensors, layer).weight.dequantize(), theirs, atol=0, rtol=tolerance)


def words(word, *shape):
    return torch.full(shape, word).int()


def gptq_tensors(zeros=0x77777777, **others):
    """For a `[8, 64]` weight whose codes count from 0 to 7 along K."""
    return {"qweight": words(0x76543210, 8, 8), "qzeros": words(zeros, 2, 1), "scales": torch.ones(2, 8)} | others


def read_gptq(tensors, first_column=0, **changes):
    return unpack(gptq_scheme(GPTQ | changes, "layer"), tensors, "layer", first_column)


def test_awq_interleaves_the_output_channels():
    tensors = {"qweight": words(0xFDB9ECA8, 2, 1), "qzeros": words(0x00000010, 1, 1), "scales": torch.ones(1, 8)}
    weight, _ = unpack(awq_scheme(AWQ), tensors, "layer")
    assert weight.dequantize()[:, 0].tolist() == [8, 9, 9, 11, 12, 13, 14, 15]


@pytest.mark.parametrize(("version", "word"), [("gptq_v2", 0xF1802345), ("gptq", 0xF1802345 - 0x11111111)])
def test_gptqs_zero_points_from_0_to_15(version, word):
    weight, _ = read_gptq(gptq_tensors(word), checkpoint_format=version)
    assert torch.equal(weight.dequantize(), torch.arange(64.0) % 8 - torch.tensor([5, 4, 3, 2, 0, 8, 1, 15])[:, None])


@pytest.mark.parametrize("word", [0x77777777, 0x88888888])
def test_a_symmetric_weight_holds_no_zero_points_whatever_its_version(word):
    weight, _ = read_gptq(gptq_tensors(word), sym=True)
    assert weight.unpack()[2] is None


def test_act_order_gathers_each_groups_columns():
    tensors = gptq_tensors(g_idx=torch.arange(64).int() % 2, scales=torch.tensor([[1.0], [3.0]]).expand(2, 8))
    weight, order = read_gptq(tensors, desc_act=True)
    assert torch.equal(weight.dequantize()[0], ((torch.arange(64) % 8 - 8) * torch.tensor([1.0, 3.0] * 32))[order])


def test_a_later_part_of_k_has_later_groups():
    assert read_gptq(gptq_tensors(g_idx=torch.arange(64, 128).int() // 32), first_column=64).input_order is None


def test_the_first_dynamic_rule_that_matches_decides():
    description = GPTQ | {"dynamic": {r"-:.*\.1\.": {}, r"+:.*mlp": {"group_size": 64}, r".*": {"group_size": -1}}}
    assert gptq_scheme(description, "layers.1.mlp") is None
    assert [gptq_scheme(description, name).scale.columns for name in ("layers.2.mlp", "layers.2.o")] == [64, None]


@pytest.mark.parametrize(
    ("tensors", "changes", "message"),
    [
        (gptq_tensors(0x77777677), {"sym": True}, "says that layer is symmetric, but its qzeros vary"),
        (gptq_tensors(), {"desc_act": True}, "in act-order, but the checkpoint lacks its g_idx"),
        (gptq_tensors(g_idx=torch.arange(64) % 2), {}, "g_idx .* does not say that it is in act-order"),
        (gptq_tensors(g_idx=torch.arange(64) // 40), {"desc_act": True}, "g_idx .* its groups differ in size"),
    ],
)
def test_tensors_that_belie_the_config_are_refused(tensors, changes, message):
    with pytest.raises(ValueError, match=message):
        read_gptq(tensors, **changes)


def test_fused_matrices_must_share_their_global_scale():
    scheme = weight_only_scheme(WEIGHT_ONLY["nvfp4"], "nvfp4-pack-quantized")
    tensors = {grid.name: torch.zeros(grid.shape(8, 32), dtype=grid.dtype) for grid in scheme.grids}
    with pytest.raises(ValueError, match="fused in qkv differ in weight_global_scale"):
        unpack(scheme, tensors | {"weight_global_scale": torch.tensor([1.0, 1.0, 2.0])}, "qkv")


@pytest.mark.parametrize(
    ("rows", "depth", "message"), [(8, 48, "up.scales covers 32 columns.* has 48"), (12, 64, "up.qzeros covers 8 rows")]
)
def test_a_group_or_word_that_is_cut_is_refused(rows, depth, message):
    with pytest.raises(ValueError, match=message):
        check_extents(gptq_scheme(GPTQ, "up"), "up", rows, depth)


READERS = {
    "awq": lambda changes: awq_scheme(AWQ | changes),
    "gptq": lambda changes: gptq_scheme(GPTQ | changes, "layer"),
    "compressed": lambda changes: weight_only_scheme(INT4 | changes, changes.get("format", "pack-quantized")),
}


@pytest.mark.parametrize(
    ("reader", "changes", "message"),
    [
        ("awq", {"bits": 8}, "bits is 8"),
        ("awq", {"version": "gemv"}, "version is 'gemv'"),
        ("awq", {"zero_point": False}, "zero_point is False"),
        ("awq", {"group_size": 16}, "group_size is 16"),
        ("gptq", {"sym": "false"}, "whether the codes are symmetric is 'false'"),
        ("gptq", {"bits": 3}, "bits is 3"),
        ("gptq", {"bits": 8}, "zero points only in 4 bits"),
        ("gptq", {"group_size": 1024}, "group_size is 1024"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        ("gptq", {"is_marlin_format": True}, "is_marlin_format is True"),
        ("gptq", {"pack_dtype": "int16"}, "pack_dtype is 'int16'"),
        ("compressed", {"num_bits": 2}, "num_bits is 2"),
        ("compressed", {"group_size": 48}, "group_size is 48"),
        ("compressed", {"strategy": "tensor"}, "strategy is 'tensor'"),
        ("compressed", {"format": "marlin-24"}, "format is 'marlin-24'"),
        ("compressed", {"type": "float", "format": "mxfp4-pack-quantized"}, "group_size is 128"),
    ],
)
def test_a_config_is_refused_by_name(reader, changes, message):
    with pytest.raises(ValueError, match=message):
        READERS[reader](changes)
