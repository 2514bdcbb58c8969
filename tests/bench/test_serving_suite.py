"""The serving suite: its steps, how it calls vLLM, and what its checks catch."""

import dataclasses
import itertools
import math
import statistics
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from support.machine import needs_hopper
from typer.testing import CliRunner

from octile.bench import read_report
from octile.bench.harness import timing
from octile.bench.harness.measure import WrongResultError, measure
from octile.bench.harness.report import Measurement
from octile.bench.harness.steps import Request, Step, random_inputs, random_steps, sampled_check
from octile.bench.peers import vllm
from octile.bench.suites import serving
from octile.bench.suites.serving import MIXED, RANDOM, STORAGES, SUITE, _case, binary_tree
from octile.cli import _bench, app

CPU, E4M3 = torch.device("cpu"), torch.float8_e4m3fn
GROUPS = {group.name: group for group in SUITE.groups}

MIXTURE = Step((Request(1, 70), Request(3, 3), Request(40, 200), Request(1, 17)), heads=12, kv_heads=4, dim=64)
WINDOWED = dataclasses.replace(MIXTURE, heads=3, kv_heads=1, page_size=64, window=20)
DRAFTS = Step((Request(4, 20),) * 3, heads=4, kv_heads=2, dim=64)
each_storage = pytest.mark.parametrize("storage", STORAGES.values(), ids=str)


def is_index(x, *shape):
    return x.dtype == torch.int32 and x.shape == shape and x.is_contiguous()


def get_scheduler_metadata(**arguments):
    return arguments


def attend(q, k, v, starts, lengths, table, visible):
    """`visible` gets each key's distance behind each query."""
    outs = []
    for rows, length, pages in zip(q.float().split(starts.diff().tolist()), lengths.tolist(), table, strict=True):
        keys, values = (x.float()[pages].flatten(end_dim=1)[:length].transpose(0, 1) for x in (k, v))
        mask = visible(torch.arange(length - len(rows), length)[:, None] - torch.arange(length))
        out = torch.nn.functional.scaled_dot_product_attention(
            rows.transpose(0, 1), keys, values, mask, enable_gqa=True
        )
        outs.append(out.transpose(0, 1))
    return torch.cat(outs)


def flash_attn_varlen_func(
    q, k, v, *, max_seqlen_q, cu_seqlens_q, max_seqlen_k, seqused_k, causal, window_size, block_table, out,
    scheduler_metadata, num_splits, fa_version, q_descale=None, k_descale=None, v_descale=None,
):  # fmt: skip
    """Require what FlashAttention-3 requires, and what vLLM gives it."""
    batch, (_, heads, dim), (_, page_size, kv_heads, _) = len(seqused_k), q.shape, k.shape
    assert (fa_version, num_splits, causal) == (3, 0, True)
    assert q.dtype == k.dtype == v.dtype in (torch.bfloat16, E4M3)
    assert (out.dtype, out.shape, q.is_contiguous(), out.is_contiguous()) == (torch.bfloat16, q.shape, True, True)
    assert k.stride() == v.stride() == (page_size * kv_heads * 2 * dim, kv_heads * 2 * dim, 2 * dim, 1)
    assert v.data_ptr() - k.data_ptr() == dim * k.itemsize
    assert is_index(cu_seqlens_q, batch + 1)
    assert is_index(seqused_k, batch)
    assert is_index(block_table, batch, -(-max_seqlen_k // page_size))
    assert 0 <= block_table.min() <= block_table.max() < len(k)
    assert (max_seqlen_q, max_seqlen_k) == (cu_seqlens_q.diff().max(), seqused_k.max())
    for descale in (q_descale, k_descale, v_descale) if q.dtype == E4M3 else ():
        assert (descale.dtype, descale.tolist()) == (torch.float32, [[1.0] * kv_heads] * batch)
    assert scheduler_metadata in (None, {
        "batch_size": batch, "max_seqlen_q": max_seqlen_q, "max_seqlen_k": max_seqlen_k, "num_heads_q": heads,
        "num_heads_kv": kv_heads, "headdim": dim, "cache_seqlens": seqused_k, "qkv_dtype": q.dtype,
        "cu_seqlens_q": cu_seqlens_q, "page_size": page_size, "causal": causal, "window_size": window_size,
        "num_splits": num_splits,
    })  # fmt: skip
    left = max_seqlen_k if window_size == (-1, -1) else window_size[0]
    return out.copy_(attend(q, k, v, cu_seqlens_q, seqused_k, block_table, lambda gap: (gap >= 0) & (gap <= left)))


@pytest.fixture(autouse=True)
def _look_for_vllm_anew():
    vllm.obstacle.cache_clear()
    yield
    vllm.obstacle.cache_clear()


@pytest.fixture
def mock_vllm(monkeypatch):
    interface = SimpleNamespace(
        flash_attn_varlen_func=flash_attn_varlen_func,
        get_scheduler_metadata=get_scheduler_metadata,
        is_fa_version_supported=lambda version: True,
        fa_version_unsupported_reason=lambda version: "no Hopper",
    )
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__="1.2.3"))
    monkeypatch.setitem(sys.modules, "vllm.vllm_flash_attn", interface)
    return interface


@pytest.fixture
def no_vllm(monkeypatch):
    def missing():
        raise ModuleNotFoundError(name="vllm")

    monkeypatch.setattr(vllm, "_interface", missing)


def test_groups():
    sizes = {"decode": 2, "drafts": 4, "mixed": 6, "random": 200}
    expected = {f"{name}-{storage}": size for name, size in sizes.items() for storage in STORAGES}
    counts = {name: len({case.name for case in group.cases}) for name, group in GROUPS.items()}
    assert counts == expected | {"tree": 12, "hadamard": 2}
    assert [group.name for group in SUITE.select(["tree", "mixed-*8"])] == ["mixed-fp8", "mixed-int8", "tree"]
    *decodes, chunk = MIXED["1×1900/3000 + 120 decodes"].requests
    assert (chunk, len(decodes), statistics.mean(each.keys for each in decodes)) == ((1900, 3000), 120, 2000)


def test_random_steps_are_seeded_and_span_their_ranges():
    steps = list(RANDOM.values())
    assert steps == [step for _, step in random_steps(200, 0)]
    assert all(1 <= queries <= keys for step in steps for queries, keys in step.requests)
    for sizes, limit in (
        ([len(step.requests) for step in steps], 256),
        ([step.starts[-1] for step in steps], 8192),
        ([step.most_keys for step in steps], 131072),
        ([step.cache_values * 2 for step in steps], 2**31),
        ([step.operations for step in steps], 1e12),
    ):
        assert min(sizes) < limit / 100 < 0.7 * limit < max(sizes) <= limit
    assert {step.heads / step.kv_heads for step in steps} >= {1, 4, 7, 16}
    layers = {(step.dim, step.page_size, step.window is None) for step in steps}
    assert layers == set(itertools.product((64, 128, 256), (16, 64), (False, True)))


def test_work_counts_only_what_is_visible():
    step = Step((Request(2, 10), Request(3, 3)), heads=1, kv_heads=1, dim=1, window=4)
    assert (step.operations, step.cache_values) == (4 * (4 + 4 + 1 + 2 + 3), 2 * (5 + 3))


def test_tables_are_shuffled_and_share_no_live_page():
    inputs = random_inputs(WINDOWED, CPU, copies=3)
    live = [WINDOWED.live_pages(request) for request in WINDOWED.requests]
    pages = [
        row[n].item() for table in inputs.tables for row, columns in zip(table, live, strict=True) for n in columns
    ]
    assert pages != sorted(pages) == list(range(len(inputs.kv)))


@each_storage
@pytest.mark.parametrize("step", [MIXTURE, WINDOWED], ids=str)
@pytest.mark.usefixtures("mock_vllm")
def test_every_contender_is_checked_and_raced_on_rotating_pages(raced, step, storage):
    result = measure(_case("case", step, storage), CPU)
    assert list(result.errors) == list(raced) == ["octile", "FA3", "FA3 ahead"]
    assert all(0 < error < 0.01 for error in result.errors.values())
    assert all(not torch.equal(first().clone(), second()) for first, second in raced.values())
    own, ahead = raced["FA3"][0], raced["FA3 ahead"][0]
    assert (own.keywords["scheduler_metadata"], bool(ahead.keywords["scheduler_metadata"])) == (None, True)
    assert own.args[0].dtype == (E4M3 if storage.quantized else torch.bfloat16)


@each_storage
@pytest.mark.parametrize("row", [0, 4, 43, 44])
@pytest.mark.parametrize("head", [0, -1])
def test_one_wrong_row_of_the_peer_stops_the_race(raced, mock_vllm, storage, row, head):
    def faulty(*tensors, **options):
        out = flash_attn_varlen_func(*tensors, **options)
        out[row, head] *= 0.8
        return out

    mock_vllm.flash_attn_varlen_func = faulty
    with pytest.raises(WrongResultError, match="FA3 is wrong"):
        measure(_case("case", MIXTURE, storage), CPU)
    assert not raced


@pytest.mark.usefixtures("raced", "mock_vllm")
def test_the_peers_tolerance_is_not_ours(monkeypatch):
    right = serving.paged_attention
    monkeypatch.setattr(serving, "paged_attention", lambda *tensors, **options: 1.1 * right(*tensors, **options))
    with pytest.raises(WrongResultError, match="octile is wrong"):
        measure(_case("case", MIXTURE, STORAGES["fp8"]), CPU)


def test_the_check_tells_a_tree_from_causal():
    tree, inputs = torch.tensor(binary_tree(4)), random_inputs(DRAFTS, CPU)
    assert tree.int().tolist() == [[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 1, 0, 1]]
    mask = torch.cat((torch.ones(4, 16, dtype=torch.bool), tree), 1)
    out = attend(inputs.q, *inputs.kv.chunk(2, -1), inputs.starts, inputs.lengths, inputs.tables[0], lambda _: mask)
    assert sampled_check(inputs, torch.Tensor.float, tree=tree)(out) < 1e-4
    assert sampled_check(inputs, torch.Tensor.float)(out) > 0.1


@each_storage
def test_a_tree_races_causal(raced, storage):
    measure(_case("case", DRAFTS, storage, serving._tree_against_causal), CPU)
    assert list(raced) == ["octile", "causal"]


def test_hadamard_races_a_plain_cache(raced):
    measure(_case("case", DRAFTS, STORAGES["int8"], serving._hadamard_against_plain), CPU)
    assert list(raced) == ["octile", "plain"]


@pytest.mark.usefixtures("raced", "no_vllm")
def test_without_vllm_ours_is_timed_alone():
    assert list(measure(_case("case", MIXTURE, STORAGES["int8"]), CPU).microseconds) == ["octile"]


def test_a_card_that_vllm_refuses_is_named(mock_vllm):
    mock_vllm.is_fa_version_supported = lambda version: False
    assert "no Hopper" in GROUPS["mixed-bf16"].caveat()


def test_planning_does_not_look_for_vllm(monkeypatch):
    monkeypatch.delattr(vllm, "_interface")
    assert not GROUPS["random-int8"].cases[4].prepare_ours(torch.device("meta")).peers


def test_importing_the_suites_does_not_import_vllm(tmp_path):
    (tmp_path / "vllm.py").write_text("raise SystemExit(1)")
    script = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import octile.bench, octile.cli"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Run the command with a stand-in for the GPU, on which each case is slower than the last."""
    pytest.importorskip("triton")
    times = itertools.count(1.0)

    def measure(case, device):
        if case in GROUPS["hadamard"].cases:
            raise WrongResultError("octile is wrong")
        peers = {} if vllm.obstacle() else {"FA3": 100.0}
        return Measurement(case.name, case.work, ["a_kernel"], {"octile": next(times), **peers}, {})

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_bench, "_gpu", lambda: CPU)
    monkeypatch.setattr(_bench, "measure", measure)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a card")
    return lambda *arguments: CliRunner().invoke(app, ["bench", *arguments])


@pytest.mark.usefixtures("mock_vllm")
def test_a_long_group_prints_its_worst_and_outlives_a_later_failure(run):
    result = run("serving", "-g", "random-bf16", "-g", "hadamard")
    assert (result.exit_code, result.stderr) == (1, "Error: octile is wrong\n")
    assert "worst 0.500 (#199 " in result.stdout
    assert len(result.stdout.splitlines()) < 40
    report = read_report("octile-serving.json")
    assert (len(report.groups[0].measurements), report.versions["vllm"]) == (200, "1.2.3")


@pytest.mark.usefixtures("no_vllm")
def test_the_command_says_that_vllm_is_missing(run):
    result = run("serving", "-g", "*-bf16")
    assert result.exit_code == 0, result.output
    assert "only Octile's times follow: vLLM is not installed" in result.stderr
    assert "ratio" not in result.stdout
    assert [group.peers for group in read_report("octile-serving.json").groups] == [[]] * 4
    pytest.importorskip("matplotlib")
    assert "without a peer" in run("chart", "octile-serving.json", "--out", "chart.svg").stderr


@pytest.mark.gpu
@needs_hopper
@each_storage
def test_contenders_replay_in_cuda_graphs(monkeypatch, storage):
    monkeypatch.setattr(timing, "_BURST_MILLISECONDS", 1)
    result = measure(_case("case", MIXTURE, storage), torch.device("cuda"))
    assert all(map(math.isfinite, result.microseconds.values()))
