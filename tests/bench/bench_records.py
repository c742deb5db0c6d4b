"""Made-up runs with round numbers, so that every derived figure can be checked by hand."""

from fused_residual.bench.results import ADD_FLOOR, COPY_FLOOR, CaseResult, Environment, Pass, Run, VariantResult

ENVIRONMENT = {
    "suite": "short",
    "date": "2026-01-01",
    "device_type": "cpu",
    "device": "Example CPU",
    "cpu": "Example CPU",
    "instruction_set": "AVX2",
    "threads": 2,
    "huge_pages": "madvise",
    "system": "Linux x86_64",
    "python": "3.12.0",
    "torch": "2.13.0",
    "fused_residual": "0.1.0",
    "commit": "unknown",
}


def variant(name, role, milliseconds, kept=None, peak=None):
    medians = milliseconds if isinstance(milliseconds, list) else [milliseconds] * 3
    passes = [Pass(median / 1e3, median / 1e3, median / 1e3, 10) for median in medians]
    return VariantResult(name, role, passes, kept_bytes=kept, peak_bytes=peak)


def case(elements=2**20, fused=2, eager=10, compiled=8, kept=4, section="sizes", depth=1):
    variants = [
        variant("eager", "eager", eager, 4 * elements, 12 * elements),
        *([variant("torch.compile", "compiled", compiled)] if compiled else []),
        VariantResult("naive inplace", "stock", raises="modified by an inplace operation"),
        variant("fused", "ours", fused, kept * elements, 8 * elements),
        variant(ADD_FLOOR, "floor", 1.6),
        variant(COPY_FLOOR, "floor", 1),
    ]
    phase = "step" if section == "depth" else "train"
    fields = ("tanh", phase, "float32", "contiguous", [elements], depth, 24 * elements, 2, "AVX2")
    return CaseResult(f"{section}-tanh-{elements}", section, *fields, variants=variants)


def run(*cases, **environment):
    return Run(Environment(**ENVIRONMENT | environment), list(cases))
