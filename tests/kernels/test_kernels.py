"""The C++ kernels against MLX's own operations."""

import functools
import shutil
import sys
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.models import llama as stock_llama
from mlx_lm.models import qwen3_5

import mtplx
from mtplx.engine.scheduling.batcher import Batcher
from mtplx.engine.scheduling.scheduler import Scheduler
from mtplx.kernels import copies, recurrence, sampling
from mtplx.kernels import platform as platforms
from mtplx.kernels.cpu import build, packing
from mtplx.kernels.cpu.paged_cache import PagedCache
from mtplx.kernels.cpu.registry import CpuKernels
from mtplx.kernels.interface import Span
from mtplx.kernels.quantization import Quantization
from mtplx.kernels.registry import KernelRegistry
from mtplx.kernels.sampling import SamplingParams, noise_key
from mtplx.models.heads import mtp
from mtplx.models.heads.mtp_module import HeadModule, Wiring
from mtplx.models.layers.attention import AttentionLayer, attention_layer
from mtplx.models.layers.stack import SequentialStack
from mtplx.models.target import ForwardBatch
from mtplx.training.cpu_operations import CpuTrainingOps
from mtplx.training.operations import TrainingOps
from mtplx.tuning.passes import run_until
from tests.support.delta import random_delta_case

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the CPU kernels are for Linux")

# Of the largest output: activations are rounded to 16 bits, and the cache to half precision.
MATMUL_TOLERANCE, LAYER_TOLERANCE = 2e-4, 2e-3


@pytest.fixture(scope="module")
def kernels():
    chosen = platforms.select_platform().kernels
    assert isinstance(chosen, CpuKernels)
    return chosen


@pytest.fixture(scope="module")
def sampler():
    return platforms.select_platform().sampler


def packed(kernels, weight, bits, group, *affine):
    matrix = kernels.library.matrix(*weight.shape, bits, group)
    matrix.place()
    matrix.repack(*affine) if affine else matrix.quantize(weight)
    return matrix


def close(ours, theirs, tolerance):
    return mx.abs(ours - theirs).max() <= tolerance * mx.abs(theirs).max()


@pytest.mark.parametrize("seed", range(24))
def test_matmul_matches_mlx_and_rows_are_independent(kernels, seed):
    random = np.random.RandomState(seed)
    bits, group = int(random.choice([4, 8])), int(random.choice([32, 64, 128]))
    rows, outputs = int(random.choice([1, 2, 3, 5, 7, 17, 61, 130])), random.randint(1, 90)
    x = mx.array(random.randn(rows, group * random.randint(1, 6)), mx.float32)
    weight = mx.array(random.randn(outputs, x.shape[1]) * 0.05).astype(
        [mx.bfloat16, mx.float16][seed % 2]
    )
    codes, scales, biases = mx.quantize(weight, group, bits)
    matrix = packed(kernels, weight, bits, group, codes, scales, biases)
    exact = mx.dequantize(codes, scales.astype(mx.float32), biases.astype(mx.float32), group, bits)
    ours = matrix.multiply(x)
    assert close(ours, x @ exact.T, MATMUL_TOLERANCE)
    assert close(matrix.lookup(mx.arange(outputs)), exact, 1e-6)
    assert mx.array_equal(ours, mx.concatenate([matrix.multiply(row[None]) for row in x]))
    assert mx.array_equal(matrix.gather([outputs - 1, 0]).multiply(x), ours[:, [outputs - 1, 0]])


def test_8_bits_err_no_more_than_rounding_between_the_extremes(kernels):
    weight = mx.random.normal((400, 128), key=mx.random.key(0))
    weight[3], weight[4] = 0, 0.25
    ours = packed(kernels, weight, 8, 64).lookup(mx.arange(400))
    groups = weight.reshape(-1, 64)
    step = (groups.max(1) - groups.min(1)) / 255
    assert mx.square(ours - weight).mean() <= 1.02 * mx.square(step).mean() / 12
    assert mx.array_equal(ours[3:5], weight[3:5])


def test_4_bits_serve_small_and_large_inputs_alike_and_keep_zero(kernels):
    random = np.random.RandomState(0)
    sizes, kept = random.choice([0.1, 1, 5], 128), random.rand(400, 128) < 0.9
    weight = mx.array(random.randn(400, 128) * sizes * kept, mx.float32)
    weight[3] = 0
    matrix, x = packed(kernels, weight, 4, 64), mx.array(random.randn(3, 128), mx.float32)
    ours = matrix.lookup(mx.arange(400))
    errors = np.array(ours - weight) / sizes
    assert errors.std(0).max() < 0.11 and np.abs(errors[~kept]).max() < 0.005
    assert close(matrix.multiply(x), x @ ours.T, MATMUL_TOLERANCE)
    assert mx.array_equal(matrix.gather([7]).multiply(x), matrix.multiply(x)[:, 7:8])


def test_a_fused_layer_gives_each_4_bit_matrix_its_own_gains(kernels):
    size = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    args = stock_llama.ModelArgs("llama", **size, num_hidden_layers=1, vocab_size=1, rms_norm_eps=1)
    mx.random.seed(0)
    block = stock_llama.TransformerBlock(args)
    block.apply(lambda w: w * mx.random.uniform(0.2, 3, w.shape[-1:]))
    kernels.prepare(block, Quantization(4))
    x, layers = mx.random.normal((9, 64)), (attention_layer(block, kernels), AttentionLayer(block))
    assert not isinstance(layers[0], AttentionLayer)
    assert close(*(layer(x, [Span(layer.new_cache(), 9, 0)]) for layer in layers), LAYER_TOLERANCE)


def test_packed_weights_are_kept_and_a_damaged_copy_is_replaced(kernels, tmp_path, monkeypatch):
    monkeypatch.setenv("MTPLX_CACHE", str(tmp_path))
    monkeypatch.setattr(packing, "MIN_CACHED_BYTES", 0)

    def output(seed, revision):
        mx.random.seed(seed)
        module = nn.Sequential(nn.Linear(64, 32, bias=False))
        kernels.prepare(module, Quantization(8), revision)
        return module(mx.ones((1, 64))).tolist()

    first = output(0, "a")
    (file,) = tmp_path.glob("weights/*")
    assert output(1, "a") == first  # read from the file, since these weights would give another
    for damaged in (file.read_bytes()[:100], b"\xff" * 64 + file.read_bytes()[64:]):
        file.write_bytes(damaged)
        assert output(0, "a") == first
        assert file.read_bytes() != damaged
    monkeypatch.setattr(packing, "CACHE_BYTES", file.stat().st_size)
    assert output(1, "b") != first
    assert [path == file for path in tmp_path.glob("weights/*")] == [False]


@pytest.mark.parametrize(("rows", "kept", "advance"), [(1, 0, True), (4, 2, False), (19, 3, True)])
def test_the_gated_delta_kernel_matches_stock(kernels, rows, kept, advance):
    mx.random.seed(rows)
    rule, state, replay, inputs = random_delta_case(2, 20, 4, 12, kept, rows)
    wanted, after = recurrence.replay_and_run(rule, state, replay, inputs, advance)
    out, ours = kernels.delta_rule(rule, state, replay, inputs, advance)
    assert close(out, wanted, 1e-5)
    assert all(close(a, b, 1e-5) for a, b in zip(ours, after, strict=True))
    _, first = kernels.delta_rule(rule, state, replay, inputs[:1], True)
    if rows > 1:
        assert mx.array_equal(kernels.delta_rule(rule, first, None, inputs[1:], True)[0], out[1:])


@pytest.mark.parametrize("favour", ["kernel", "stock"])
def test_copies_are_favoured_by_the_length_of_their_match(sampler, favour):
    function = sampler.favour_copies if favour == "kernel" else copies.favour_copies

    def levels(*context):
        arrays = mx.zeros((1, 5)), mx.array([9, 8, 7, 1, 4]), mx.array(context), mx.arange(8.0)
        return function(*arrays, 10).tolist()[0]

    assert levels(1, 2, 9, 3, 2, 8, 7, 1, 2) == [3, 2, 1, 1, 0]
    assert levels(1) == [0, 0, 0, 1, 0]
    assert levels(*[1] * 20) == [0, 0, 0, 7, 0]


@pytest.mark.parametrize("flips", [(False, False), (False, True), (True, False), (True, True)])
def test_training_operations_and_their_gradients_match_stock(kernels, flips):
    mx.random.seed(0)
    a, b = (mx.random.normal((2, lines, 301)) * 0.3 for lines in (19, 35))
    a, b = a.swapaxes(1, 2) if flips[0] else a, b if flips[1] else b.swapaxes(1, 2)
    grad = mx.random.normal((2, 19, 35))

    def run(training):
        function = lambda a, b: training.softmax(training.matmul(a, b, flips))  # noqa: E731
        value, gradients = mx.vjp(function, [a, b], [grad])
        return value + gradients

    for ours, theirs in zip(run(CpuTrainingOps(kernels.library)), run(TrainingOps()), strict=True):
        assert close(ours, theirs, 4e-3)


@pytest.mark.parametrize("seed", range(40))
def test_evaluating_on_this_thread_gives_what_mlx_gives(kernels, seed):
    def graph():
        random = np.random.RandomState(seed)
        start = mx.array(random.randn(8, 8), mx.float32)
        made = [start, start.T + 0]
        mx.async_eval(made) if seed % 2 else mx.eval(made)
        for _ in range(12):
            x, y = (made[i] for i in random.randint(len(made), size=2))
            cut = int(random.randint(9))
            choices = [
                mx.concatenate([x[:cut], y[cut:]]),
                mx.concatenate([x[:, cut:], y[:, :cut]], axis=1),
                mx.concatenate(mx.split(x, 2, axis=1)[::-1], axis=1),
                x[::-1, ::-1] + y,
                mx.contiguous(x[:, ::-1]),
                x[:, ::-1][mx.array(random.randint(-8, 8, size=16), mx.int32)[::2]],
                kernels.library.swiglu(x, y),
                x.T * y,  # which only MLX can do
            ]
            made.append(choices[random.randint(len(choices) - (seed % 4 > 0))])
        return made[-3:]

    ours, stock = graph(), graph()
    assert kernels.library.evaluate(ours) or seed % 4 == 0
    assert all(map(mx.array_equal, ours, stock))


def test_other_gathers_are_left_to_mlx(kernels):
    x, rows = mx.arange(9).reshape(3, 3), mx.array([2, 0])
    table, unsigned, halves = rows[None], rows.astype(mx.uint8), x.astype(mx.float16)
    mx.eval(x, table, unsigned, halves)
    for gathered in (mx.take(x, rows, axis=1), x[rows, rows], x[table], x[unsigned], halves[rows]):
        assert not kernels.library.evaluate([gathered])


def test_each_call_of_a_compiled_function_is_evaluated(kernels):
    joined = mx.compile(lambda x, y: mx.concatenate([x, y]))
    parts = [mx.array([n]) for n in range(3)]
    whole = joined(joined(parts[0], parts[1])[1:], parts[2])
    assert kernels.library.evaluate([whole]) and whole.tolist() == [1, 2]


def test_a_fused_stack_equals_its_layers_in_turn(llama):
    target, results = llama.loaded.target, []
    fused = llama.platform.kernels.fuse_stack(target.layers)
    x = target.embed(mx.arange(12))
    for stack in (fused, SequentialStack(target.layers, llama.platform.device)):
        caches = [stack.new_caches(), stack.new_caches()]
        stack(x, list(map(Span, caches, (3, 9), (0, 0))), ())
        results.append(mx.stack(stack(x, list(map(Span, caches, (7, 5), (3, 9))), (1, 0))))
    assert len(fused.new_caches()) == 1 and mx.array_equal(*results)


@pytest.mark.parametrize(
    ("aux_count", "hidden_first", "bits"), [(0, False, 8), (2, False, 4), (1, True, 8)]
)
def test_a_heads_fused_input_matches_stock(kernels, aux_count, hidden_first, bits):
    mx.random.seed(0)
    module = HeadModule(nn.Module(), 64, 1e-5, aux_count, Wiring(hidden_first))
    module.embedding = nn.Embedding(40, 64)
    for norm in module.input_norms:
        norm.weight = mx.random.uniform(0.5, 2, (64,))
    module.set_dtype(mx.float16)  # the kernels store scales in half precision
    nn.quantize(module, 32, bits)
    module.set_dtype(mx.float32)
    tokens, states = mx.arange(3, 33, 3), mx.random.normal((10, 64 * (1 + aux_count)))
    inputs = [(tokens, states), (tokens[:1], states[:1, :64])]  # a first step, and a later one
    stock = mtp._input_function(module, module.embedding, KernelRegistry())
    expected = [stock(*each) for each in inputs]
    kernels.prepare(module, None)
    fused = mtp._input_function(module, module.embedding, kernels)
    assert isinstance(fused, kernels.library.HeadInput)
    for each, theirs in zip(inputs, expected, strict=True):
        assert close(fused(*each), theirs, MATMUL_TOLERANCE)
    with pytest.raises(ValueError, match="width"):
        fused(tokens, states[:, :32])


@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_kernel_reads_any_slice_or_concatenation(kernels, is_lazy):
    values = mx.arange(96.0).reshape(6, 16)
    mx.eval(values)
    for source in (values, values.T.T[::-1], mx.concatenate([values.T, values.T], axis=1).T):
        x = kernels.scale(source, 1) if is_lazy else source
        for part in (
            x[2:5],
            x[::2],
            x[::-1],
            x[1:3, ::-1],
            x[:, :8],
            x[1:][1:],
            mx.concatenate([x, x], 1),
        ):
            assert mx.array_equal(kernels.scale(part, 2), 2 * part)


def test_the_device_reads_any_array_as_mlx_does():
    device, numbers = platforms.select_platform().device, mx.arange(6)
    for array in (numbers, numbers / 3, numbers[::2], numbers[:0], numbers > 2, numbers[None]):
        assert device.read(array) == array.tolist() == device.read(array)  # lazy, then evaluated


def test_a_cache_is_read_only_after_its_pending_writes(llama):
    """The pages are no part of a pass's graph, so nothing else orders their readers."""
    target = llama.loaded.target

    def snapshot_after(*chunks, waits):
        cache, position = target.new_cache(), 0
        for rows in chunks:
            target.forward(ForwardBatch(mx.arange(rows) % 200, [Span(cache, rows, position)]))
            position += rows
            if waits:
                mx.eval(cache.arrays())
        return mx.stack(list(cache.snapshot(0).entries.values()))

    for chunks in ([5], [5, 3], [5, 300, 3]):  # the last makes the cache grow
        lazy = snapshot_after(*chunks, waits=False)
        assert lazy.any() and mx.array_equal(lazy, snapshot_after(*chunks, waits=True))


def test_the_default_models_rounds_stay_on_this_thread(monkeypatch):
    """Only a cache's growth is left to MLX."""
    model, waits, evaluate = mtplx.load("smollm2-360m", cache_prompt=False), [], mx.eval
    pieces = model.stream("Count to fifty.", temperature=0, max_tokens=30, ignore_eos=True)
    next(pieces), next(pieces)
    monkeypatch.setattr(mx, "eval", lambda *arrays: waits.append(1) or evaluate(*arrays))
    assert list(pieces)[-1].result.stats.by_source["draft-mtp"].drafted
    assert not waits


def test_drafts_for_two_sequences_stay_on_this_thread(monkeypatch):
    model, waits, evaluate = mtplx.load("smollm2-360m", cache_prompt=False), [], mx.eval
    options = model.options(temperature=0, max_tokens=30, ignore_eos=True, depth=2)
    jobs = [model.new_job(model.encode(f"Count to {n}."), options) for n in ("fifty", "forty")]
    batcher = Batcher(model.new_engine(), Scheduler(chunk_tokens=240, max_running=2))
    for job in jobs:
        batcher.add(job)
    run_until(batcher, lambda: all(job.output.stats.drafted for job in jobs))
    monkeypatch.setattr(mx, "eval", lambda *arrays: waits.append(1) or evaluate(*arrays))
    run_until(batcher, lambda: any(job.has_ended for job in jobs))
    assert all(job.output.stats.accepted > 2 for job in jobs)
    assert not waits


def test_a_growing_cache_is_never_held_twice(kernels):
    cache = PagedCache(16, [2**14] * 16)
    cache.reserve(1000), cache.buffers(kernels.library)
    mx.eval(cache.arrays())
    mx.clear_cache(), mx.reset_peak_memory()
    before = mx.get_active_memory() - sum(pages.nbytes for pages in cache.pages)
    cache.reserve(2000)
    size = sum(pages.nbytes for pages in cache.pages)
    assert mx.get_peak_memory() + mx.get_cache_memory() - before < 1.25 * size


def test_pending_kernels_hold_no_python_objects(llama):
    """MLX's thread would wait for the GIL to drop them, which aborts a process that is ending."""
    target = llama.loaded.target
    owned = [target.output.matrix, target.layers[0].kernel]
    before = list(map(sys.getrefcount, owned))
    pending = target.forward(
        ForwardBatch(mx.array([1]), [Span(target.new_cache(), 1, 0)], [0])
    ).logits
    assert list(map(sys.getrefcount, owned)) == before
    mx.eval(pending)


def test_wrong_shapes_are_refused(kernels):
    matrix = packed(kernels, mx.ones((4, 64)), 8, 64)
    with pytest.raises(ValueError, match="width"):
        matrix.multiply(mx.ones((1, 32)))
    with pytest.raises(ValueError, match="out of range"):
        matrix.gather([4])


SCALED = {"factor": 4.0, "original_max_position_embeddings": 32}
LONGROPE = SCALED | {"type": "longrope", "short_factor": 1.0, "long_factor": [1.0, 3.0] * 8}


@pytest.mark.parametrize(
    ("seed", "settings"),
    [
        *((seed, {}) for seed in range(6)),
        (0, {"rope_scaling": SCALED | {"type": "llama3"}}),
        (2, {"rope_scaling": SCALED | {"type": "yarn"}}),
        (0, {"rope_scaling": LONGROPE, "max_position_embeddings": 256}),
        (2, {"rope_traditional": True}),
        (4, {"attention_bias": True}),
        (1, {"attention_bias": True}),
    ],
)
def test_fused_layer_matches_stock_and_rows_are_independent(kernels, seed, settings):
    mx.random.seed(seed)
    gated, (heads, kv_heads, dim) = seed % 2, [(4, 2, 32), (9, 3, 64), (2, 2, 16)][seed % 3]
    size = {"hidden_size": 96, "intermediate_size": 160, "head_dim": dim, "rms_norm_eps": 1e-5}
    size |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, **settings}
    if gated:
        block = qwen3_5.DecoderLayer(qwen3_5.TextModelArgs(**size, full_attention_interval=1), 0)
    else:
        block = stock_llama.TransformerBlock(
            stock_llama.ModelArgs("llama", **size, num_hidden_layers=1, vocab_size=1)
        )
    block.apply(
        lambda w: (w * 2 if w.ndim == 2 else mx.random.uniform(0.5, 1.5, w.shape)).astype(
            mx.bfloat16
        )
    )
    nn.quantize(block, 32, [8, 4][seed // 3])
    block.set_dtype(mx.float32)
    x = mx.random.normal((150, 96))

    def run(layer, cuts):
        cache = layer.new_cache()
        parts = mx.split(x, cuts)
        return mx.concatenate([layer(p, [Span(cache, len(p), cache.offset)]) for p in parts])

    stock = run(AttentionLayer(block, has_output_gate=bool(gated)), [70])
    mx.eval(stock)
    kernels.prepare(block, None)
    fused = attention_layer(block, kernels)
    assert not isinstance(fused, AttentionLayer)
    whole = run(fused, 1)
    assert close(whole, stock, LAYER_TOLERANCE)
    assert mx.array_equal(whole, run(fused, 150))
    assert mx.array_equal(whole, run(fused, [3, 4, 15, 17, 34, 140]))
    filled, other = fused.new_cache(), fused.new_cache()
    fused.fill(x[:100], [Span(filled, 100, 0)])
    shared = fused(mx.concatenate([x[:7], x[100:104]]), [Span(other, 7, 0), Span(filled, 4, 100)])
    assert mx.array_equal(shared, mx.concatenate([whole[:7], whole[100:104]]))


@pytest.mark.parametrize(
    "settings",
    [
        (0, 0, 1, 0),
        (1, 0, 1, 0),
        (0.7, 20, 1, 0),
        (0.8, 0, 0.9, 0),
        (1.5, 50, 0.8, 0.05),
        (1, 0, 0, 0),
    ],
)
@pytest.mark.parametrize("size", [7, 1003])
def test_sampler_matches_plain_mlx(sampler, settings, size):
    logits = mx.random.normal((40, size), key=mx.random.key(size)) * 2
    logits[::2, 3] = -mx.inf
    params = [SamplingParams(*settings, noise_key(1, row)) for row in range(40)]
    for ids in (None, mx.arange(size) * 3):
        ours, theirs = sampler.sample(logits, params, ids), sampling.sample(logits, params, ids)
        assert ours[0].tolist() == theirs[0].tolist()
        assert mx.allclose(ours[1], theirs[1], atol=1e-5)
    assert mx.allclose(
        sampler.distribution(logits, params), sampling.distribution(logits, params), atol=1e-5
    )


def test_without_a_compiler_it_says_so_once_and_runs_on_stock(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("MTPLX_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(
        platforms, "cpu_platform", functools.cache(platforms.cpu_platform.__wrapped__)
    )
    assert [platforms.select_platform().name for _ in range(2)] == ["mlx", "mlx"]
    assert caplog.text.count("Install one") == 1


def test_a_damaged_library_is_built_again(kernels, tmp_path, monkeypatch):
    sound, built = Path(kernels.library.__file__), []
    monkeypatch.setenv("MTPLX_CACHE", str(tmp_path))
    monkeypatch.setattr(build, "_compile", lambda flags, to: built.append(shutil.copy(sound, to)))
    monkeypatch.setattr(build.importlib.util, "module_from_spec", lambda spec: kernels.library)
    for _ in range(2):
        build.load()
    (library,) = tmp_path.glob("kernels/*.so")
    library.write_bytes(library.read_bytes()[:5000])
    build.load()
    assert len(built) == 2
    assert library.read_bytes() == sound.read_bytes()
