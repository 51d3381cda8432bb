"""Summarise values in host memory, with the best kernel that this installation has."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from otel_ml.tensors import _cores, _numpy_kernel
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

PART = 1 << 22  # Values: a millisecond's work, beside which a thread or a merge costs little.
_WIDTHS = {"f": 4, "H": 2, "e": 2}  # Not float64: a merge would round the mean of values that barely differ.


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
    return _as_summary(_run(spans))


def summarize_each(spans: Sequence[Span], owner: object) -> list[Summary]:
    """One summary for each span, on several cores if that pays. `owner` keeps their memory valid."""
    # The kernel empties the caches, so all its calls come together, and Python's own work afterwards.
    if sum([size for _, size, _ in spans]) < 2 * PART:
        return list(map(_as_summary, [_run((span,)) for span in spans]))
    parts = list(map(_cut, spans))
    jobs = sorted({(part,) for each in parts for part in each}, key=lambda job: -job[0][1])
    found = dict(zip(jobs, _cores.share(_run, jobs, _cores.allowed(), owner), strict=True))
    summaries = [[_as_summary(found[part,]) for part in each] for each in parts]
    return [each[0] if len(each) == 1 else merge(each) for each in summaries]


def complete(stored: Summary, zeros: int, repeats: int, magnitudes: bool) -> Summary:
    """Extend the summary of what an array stores to all that it stands for."""
    if repeats > 1:
        stored = _repeat(stored, repeats)
    if zeros:
        implicit = EMPTY._replace(count=zeros, min=0.0, max=0.0, mean=0.0, std=0.0, zero_count=zeros)
        stored = merge([stored, implicit])
    return stored._replace(magnitudes=True) if magnitudes else stored


def _run(spans: Iterable[Span]) -> Any:
    return _kernel.summarize(spans, kernel == "avx2")


def _as_summary(found: Any) -> Summary:
    statistics, positive, negative = found
    return Summary._make((*statistics, SCALE, Buckets._make(positive), Buckets._make(negative), False))


def _cut(span: Span) -> list[Span]:
    """By its size alone, so that a summary's last digits do not depend on the number of cores."""
    address, size, kind = span
    if size < 2 * PART or kind not in _WIDTHS:
        return [span]
    length = -(-size // (2 if size < 4 * PART else _cores.MOST_CORES))
    return [(address + at * _WIDTHS[kind], min(length, size - at), kind) for at in range(0, size, length)]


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
