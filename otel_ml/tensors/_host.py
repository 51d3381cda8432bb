"""Summarise values in host memory, with the best kernel that this installation has."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from otel_ml.tensors import _numpy_kernel
from otel_ml.tensors._values import Chunk, Values
from otel_ml.tensors.summary import EMPTY, SCALE, Buckets, Summary, merge

try:
    import otel_ml.tensors._kernel as _kernel
except ImportError:
    kernel = "numpy"
else:
    kernel = "avx2" if _kernel.has_avx2() else "portable"

# An address, a number of values, and their type as the NumPy character of a `Chunk`.
Span = tuple[int, int, str]


def kernel_name() -> str:
    """What summarises host arrays here: "avx2", "portable" or "numpy"."""
    return kernel


def summarize_values(values: Values) -> Summary:
    stored = (
        _numpy_kernel.summarize(values) if kernel == "numpy" else summarize_spans(_spans(values.chunks()))
    )
    return complete(stored, values.zeros, values.repeats, values.magnitudes)


def summarize_spans(spans: Iterable[Span]) -> Summary:
    """Run the C kernel. Each span's memory must stay valid until the next one is asked for."""
    statistics, positive, negative = _kernel.summarize(spans, kernel == "avx2")
    return Summary(*statistics, SCALE, Buckets(*positive), Buckets(*negative))


def complete(stored: Summary, zeros: int, repeats: int, magnitudes: bool) -> Summary:
    """Extend the summary of what an array stores to all that it stands for."""
    if repeats > 1:
        stored = _repeat(stored, repeats)
    if zeros:
        implicit = EMPTY._replace(count=zeros, min=0.0, max=0.0, mean=0.0, std=0.0, zero_count=zeros)
        stored = merge([stored, implicit])
    return stored._replace(magnitudes=True) if magnitudes else stored


def _spans(chunks: Iterable[Chunk]) -> Iterator[Span]:
    for chunk in chunks:
        yield chunk.ctypes.data, chunk.size, chunk.dtype.char


def _repeat(summary: Summary, times: int) -> Summary:
    def multiply(buckets: Buckets) -> Buckets:
        return Buckets(buckets.offset, tuple(count * times for count in buckets.bucket_counts))

    return summary._replace(
        count=summary.count * times,
        l2=summary.l2 * math.sqrt(times),
        zero_count=summary.zero_count * times,
        nan_count=summary.nan_count * times,
        inf_count=summary.inf_count * times,
        positive=multiply(summary.positive),
        negative=multiply(summary.negative),
    )
