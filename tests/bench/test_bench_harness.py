import dataclasses

import pytest
import torch
from fused_residual.bench import BenchError, harness, timing
from fused_residual.bench import variants as ways
from fused_residual.bench.cases import Operand, Variant
from fused_residual.bench.operations import activation_case, norm_case
from fused_residual.bench.results import ADD_FLOOR, COPY_FLOOR

N = 4096


def measure(case, device="cpu", compile=False):
    settings = harness.Settings(torch.device(device), passes=2, seconds_per_pass=0, compile=compile)
    return {variant.name: variant for variant in harness.measure(case, settings).variants}


def against_eager(function, **options):
    candidate = Variant("candidate", "ours", lambda: function, **options)
    return activation_case("test", "tanh", Operand((N,)), [ways.eager("tanh"), candidate])


def test_memory_is_what_each_variant_keeps_and_allocates(device):
    measured = measure(activation_case("test", "tanh", Operand((N,)), ways.every_variant("tanh")), device)
    eager = measured["eager"]
    assert (eager.kept_bytes, eager.peak_bytes, eager.allocations) == (4 * N, 12 * N, 3)
    assert measured["fused recompute"].kept_bytes == 4 * N  # a reference to x is not free
    assert measured["fused compact"].kept_bytes == N
    assert measured["fused inplace"].allocations == 1
    assert measured["checkpoint"].kept_bytes >= 8 * N
    assert measured["allow_mutation"].kept_bytes == 4 * N


def test_naive_inplace_raises_with_gradients_and_is_timed_without(device):
    variants = [ways.eager("tanh"), ways.naive_inplace("tanh")]
    for phase in ("forward", "train"):
        naive = measure(activation_case("test", "tanh", Operand((N,)), variants, phase), device)["naive inplace"]
        assert (naive.raises, naive.passes) == (ways.OVERWRITE_REFUSAL, [])
    measured = measure(activation_case("test", "tanh", Operand((N,)), variants, "inference"), device)
    assert measured["naive inplace"].allocations == 0
    assert [len(measured[name].passes) for name in ("naive inplace", ADD_FLOOR, COPY_FLOOR)] == [2, 2, 2]


def wrong_last_element(x, residual):
    out = x.tanh() + residual
    out.data[-1] = 0
    return out


@pytest.mark.parametrize(
    ("function", "culprit"),
    [
        (wrong_last_element, "result"),
        (lambda x, residual: (x.tanh() + residual) * float("nan"), "result"),
        (lambda x, residual: (x.tanh() + residual)[None], "result"),
        (lambda x, residual: x.tanh().detach() + (x - x.detach()) + residual, "gradient of input 1"),
        (lambda x, residual: x.tanh() + 2 * residual - residual.detach(), "gradient of input 2"),
    ],
)
def test_a_wrong_variant_is_refused(function, culprit):
    with pytest.raises(BenchError, match=f"'candidate' is wrong and was not timed: the {culprit} has"):
        measure(against_eager(function))


def test_wrong_parameter_gradients_are_refused():
    def build():
        block = ways.StockNormBlock(4, "tanh")
        block.norm.weight.register_hook(lambda gradient: 2 * gradient)
        return block

    variants = [ways.norm_variants("tanh", 4)[0], Variant("candidate", "ours", build)]
    with pytest.raises(BenchError, match="gradient of the parameters"):
        measure(norm_case("test", "tanh", Operand((2, 4, 5, 5)), variants))


def test_only_the_expected_error_counts_as_a_refusal():
    with pytest.raises(RuntimeError, match="size of tensor"):
        measure(against_eager(lambda x, residual: x[:3] + residual, refusal=ways.OVERWRITE_REFUSAL))


def test_every_call_of_an_inplace_variant_gets_the_original_values():
    seen = []

    def overwrite(x, residual):
        seen.append((x.sum().item(), residual.sum().item()))
        return residual.add_(x.tanh_())

    measure(against_eager(overwrite))
    assert len(seen) >= 5
    assert len(set(seen)) == 1


def test_variants_take_turns_and_preparation_is_not_timed(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])

    @dataclasses.dataclass
    class Costing:
        seconds: float

        def prepare(self):
            clock[0] += 100
            return ()

        def step(self, arguments):
            clock[0] += self.seconds

    blocks = list(timing.interleave({"a": Costing(1), "b": Costing(2)}, torch.device("cpu"), 3, 350))
    assert [sorted(blocks[start : start + 2]) for start in (0, 2, 4)] == [[("a", [1] * 3), ("b", [2] * 3)]] * 3


@pytest.mark.parametrize(
    ("layout", "strides", "offset"),
    [
        ("contiguous", (60, 20, 5, 1), 0),
        ("channels_last", (60, 1, 15, 3), 0),
        ("strided", (120, 40, 10, 2), 0),
        ("transposed", (60, 20, 1, 4), 0),
        ("misaligned", (60, 20, 5, 1), 1),
    ],
)
def test_variants_receive_the_named_layout(layout, strides, offset):
    seen = set()

    def note(x, residual):
        seen.add((x.stride(), x.storage_offset()))
        return x.tanh() + residual

    measure(dataclasses.replace(against_eager(note), operands=(Operand((2, 3, 4, 5), layout=layout),) * 2))
    assert seen == {(strides, offset)}


def test_conditions_apply_during_a_case_and_end_with_it():
    seen = set()

    def note(x, residual):
        seen.add((torch.get_num_threads(), torch.is_autocast_enabled("cpu"), torch.is_grad_enabled()))
        return x.tanh() + residual

    threads = torch.get_num_threads()
    measure(dataclasses.replace(against_eager(note), threads=1, autocast=True, phase="inference"))
    assert seen == {(1, True, False)}
    assert (torch.get_num_threads(), torch.is_autocast_enabled("cpu"), torch.is_grad_enabled()) == (
        threads,
        False,
        True,
    )


def test_a_disturbed_case_is_timed_again(monkeypatch):
    loads, time_once = iter([0.5, 0.01, 0.0]), harness._time
    monkeypatch.setattr(harness, "_stalled", lambda _: False)
    monkeypatch.setattr(harness, "_time", lambda *arguments: (time_once(*arguments)[0], next(loads)))
    settings = harness.Settings(torch.device("cpu"), passes=2, seconds_per_pass=0, attempts=3)
    result = harness.measure(against_eager(ways.eager("tanh").build()), settings)
    assert (result.other_load, len(result.variants[0].passes)) == (0.01, 2)


def test_a_case_is_timed_again_after_a_stall(monkeypatch):
    attempts = iter([[1.0, 9.0, 9.0], [1.0, 1.5, 9.0]])

    def timed(timeables, *_):
        return [(name, [seconds]) for seconds in next(attempts) for name in timeables], 0.0

    monkeypatch.setattr(harness, "_time", timed)
    settings = harness.Settings(torch.device("cpu"), attempts=3)
    result = harness.measure(against_eager(ways.eager("tanh").build()), settings)
    assert [one.median for one in result.variants[0].passes] == [1.0, 1.5, 9.0]


def test_a_failing_compiler_names_the_way_out():
    def backend(graph, inputs):
        raise OSError("no C++ compiler")

    with pytest.raises(BenchError, match="--no-compile"):
        measure(against_eager(torch.compile(lambda x, residual: x.tanh() + residual, backend=backend)))


def test_torch_compile_cannot_fall_back_to_eager():
    calls = iter(range(1000))
    compiled = torch.compile(lambda x, residual, tag: x.tanh() + residual if tag else x, backend="eager")

    def recompiling(x, residual):
        with torch._dynamo.config.patch(recompile_limit=1):
            return compiled(x, residual, f"call {next(calls)}")

    with pytest.raises(torch._dynamo.exc.FailOnRecompileLimitHit):
        measure(against_eager(recompiling, uses_compile=True), compile=True)
