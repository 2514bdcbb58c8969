"""The kernels that read a paged cache compile for each GPU, and Hopper's decode loop comes out as it was written."""

import pytest
import torch
from offline import (
    SM_90,
    assert_fast_loops,
    compile_call,
    compile_launch,
    count,
    each_gpu,
    instructions,
    launches_of,
    main_loops,
)
from support.machine import thorough_case

import octile

_SM_BYTES, _DRIVER_BYTES = 228 << 10, 1 << 10


def paged(backend, dtype, queries=1, dim=128, layouts=(None, None), tree=False, hadamard=False, heads=8, **options):
    cache = octile.PagedCache.empty(
        4, 16, 2, dim, dtype=dtype, k_layout=layouts[0], v_layout=layouts[1], hadamard=hadamard
    )
    q = torch.zeros(1, queries, heads, dim, dtype=torch.bfloat16)
    table, lengths = torch.zeros(1, 4, dtype=torch.int32), torch.tensor([50], dtype=torch.int32)
    options |= {"tree": torch.ones(queries, queries, dtype=torch.bool)} if tree else {"causal": True}
    return lambda: octile.paged_attention(q, cache, table, lengths, backend=backend, **options)


@each_gpu
def test_portable(gpu):
    binaries = compile_call(
        paged("portable", torch.int8, window=(9, 0), quant=octile.Quant(torch.int8, group=128)), gpu
    )
    assert [binary.entry for binary in binaries] == ["decode_kernel", "combine_kernel"]


@each_gpu
@pytest.mark.parametrize("dim", [thorough_case(32), 128, thorough_case(256)])
@pytest.mark.parametrize(
    "options", [{}, thorough_case({"return_lse": True, "quant": octile.Quant(torch.int8, group=32)})]
)
def test_combining_the_few_splits_of_many_sequences(gpu, dim, options):
    q, k = (torch.empty(200, length, 8, dim, dtype=torch.float16, device="meta") for length in (1, 999))
    launches = launches_of(lambda: octile.attention(q, k, k, **options), gpu)
    (combine,) = (launch for launch in launches if launch.kernel.name == "decode_join")
    assert combine.kernel.config.sharings > 1
    compile_launch(combine, gpu)


@pytest.mark.parametrize(
    "call",
    [
        pytest.param(paged("hopper", torch.bfloat16), id="bf16"),
        pytest.param(paged("hopper", torch.int8), id="int8"),
        thorough_case(paged("hopper", torch.float8_e4m3fn, queries=4, dim=64), id="e4m3 in 16 rows"),
        thorough_case(paged("hopper", torch.bfloat16, heads=128, layouts=("phdsx", "phds")), id="columns in 64 rows"),
    ],
)
def test_hopper_decode_streams_whole_vectors_on_evenly_filled_sms(call):
    decode, _ = launches_of(call, SM_90)
    binary = compile_launch(decode, SM_90)
    assert _SM_BYTES // (binary.shared_bytes + _DRIVER_BYTES) == decode.programs // SM_90.sms
    assert count(instructions(binary).values(), r"STG(?!\.E\.EL)") == 0, "K and V may push a record out of L2"
    (loop,) = main_loops(binary, "HMMA")
    assert count(loop, r"LDGSTS\.E\.BYPASS\.128") > 0
    assert count(loop, r"\b(STL|LDL)|LDG\.E\.[US](8|16)") == 0


@pytest.mark.parametrize(("batch", "needs_int64"), [(16, False), (64, True)])
def test_work_ranges_are_found_in_64_bits_if_lengths_could_overflow_32(batch, needs_int64):
    cache = octile.PagedCache.empty(4, 16, 2, 128, dtype=torch.bfloat16, device="meta")
    q, table = cache.k.new_empty(batch, 1, 8, 128), cache.k.new_empty(batch, 2**25, dtype=torch.int32)
    decode, _ = launches_of(lambda: octile.paged_attention(q, cache, table, table[:, 0]), SM_90)
    _, _, split_kv, *_ = decode.arguments
    assert split_kv.needs_int64.value is needs_int64


@pytest.mark.parametrize("dtype", [thorough_case(torch.bfloat16), torch.int8], ids=str)
def test_hopper_prefill_over_pages(dtype):
    *before, binary, combine = compile_call(paged("hopper", dtype, queries=2400), SM_90)
    assert [each.entry for each in before] == ["work_list_kernel", *["reused_blocks_kernel"] * (dtype == torch.int8)]
    assert combine.entry == "combine_chunks_kernel"
    assert_fast_loops(binary)


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_scratch_memory_is_bounded(dim):
    cache = octile.PagedCache.empty(4, 16, 8, dim, dtype=torch.int8, device="meta")
    q, table = cache.k.new_empty(64, 8192, 32, dim, dtype=torch.half), cache.k.new_empty(64, 2**16, dtype=torch.int32)
    _, reusing, _, combining = launches_of(lambda: octile.paged_attention(q, cache, table, table[:, 0]), SM_90)
    reused, partials = reusing.arguments[2][0].pointer.value, combining.arguments[3].records.value
    assert reused.untyped_storage().nbytes() == 128 << 20  # and as much for V
    assert partials.nbytes == 3 * SM_90.sms * 128 * (dim + 4) * 4


@each_gpu
def test_portable_tree(gpu):
    compile_call(paged("portable", torch.int8, queries=4, tree=True), gpu)


def test_hopper_decode_with_a_tree_does_not_spill():
    decode, _ = launches_of(paged("hopper", torch.int8, queries=4, tree=True), SM_90)
    assert count(instructions(compile_launch(decode, SM_90)).values(), r"\b(STL|LDL)") == 0


def test_hopper_prefill_with_a_tree_keeps_its_step():
    _, launch, _ = launches_of(paged("hopper", torch.bfloat16, queries=40, tree=True), SM_90)
    assert launch.kernel.config.block_n == 128
    assert_fast_loops(compile_launch(launch, SM_90))


@pytest.mark.thorough
def test_a_tree_over_8_bit_pages_runs_one_copy_of_the_step():
    _, launch, _ = launches_of(paged("hopper", torch.int8, queries=40, tree=True), SM_90)
    assert (launch.kernel.config.block_n, launch.kernel.config.peels_first_step) == (128, False)
    code = instructions(compile_launch(launch, SM_90)).values()
    assert count(code, "WARPGROUP.DEPBAR") < count(code, "HGMMA") / 4, "ptxas serialized the wgmmas"


@pytest.mark.parametrize("dtype", [torch.int8, thorough_case(torch.bfloat16)], ids=str)
def test_a_windows_tiles_run_one_copy_of_the_step(dtype):
    _, launch, _ = launches_of(paged("hopper", dtype, queries=40, window=(127, 0)), SM_90)
    binary = compile_launch(launch, SM_90)
    assert_fast_loops(binary)
    qk, pv, consumers = 8, 8, 2  # wgmmas in a step, at heads of 128
    assert count(instructions(binary).values(), "HGMMA") == consumers * (qk + pv + pv)  # the last P·V is issued alone


@pytest.mark.parametrize(("left", "splits"), [(254, False), (255, True)])
def test_a_narrow_window_launches_no_combine_kernel(left, splits):
    cache = octile.PagedCache.empty(64, 16, 2, 128, dtype=torch.bfloat16)
    q, table = torch.zeros(1, 40, 8, 128, dtype=torch.bfloat16), torch.zeros(1, 64, dtype=torch.int32)
    *_, combining = launches_of(
        lambda: octile.paged_attention(q, cache, table, torch.tensor([1000]), window=(left, 0), backend="hopper"), SM_90
    )
    assert bool(combining.programs) == splits


@each_gpu
def test_portable_hadamard(gpu):
    q = torch.zeros(1, 200, 2, 96, dtype=torch.float16)
    compile_call(lambda: octile.attention(q, q, q, compute=torch.int8, hadamard=True, backend="portable"), gpu)
    compile_call(paged("portable", torch.int8, dim=96, hadamard=True), gpu)


@pytest.mark.parametrize(
    ("dtype", "queries", "dim"),
    [(torch.int8, 1, 128), thorough_case(torch.int8, 4, 256), thorough_case(torch.bfloat16, 2, 96)],
)
def test_hadamard_adds_nothing_to_hoppers_decode_loop(dtype, queries, dim):
    plain, transformed = (
        compile_call(paged("hopper", dtype, queries, dim, hadamard=on), SM_90) for on in (False, True)
    )
    assert [binary.entry for binary in transformed] == ["decode_kernel", "combine_kernel"]
    (before,), (after,) = (main_loops(binaries[0], "HMMA") for binaries in (plain, transformed))
    assert count(after, r"SHFL|\b(STL|LDL)") <= count(before, r"SHFL|\b(STL|LDL)")


@pytest.mark.parametrize("dim", [thorough_case(96), 128, thorough_case(192), thorough_case(256)])
def test_hopper_prefill_with_hadamard(dim):
    _, binary, _ = compile_call(paged("hopper", torch.int8, queries=40, dim=dim, hadamard=True), SM_90)
    assert_fast_loops(binary, reloads=2 * (dim == 192))
