from collections.abc import Iterable

# count, min, max, mean, std, l2, zero_count, nan_count, inf_count
_Statistics = tuple[int, float, float, float, float, float, int, int, int]
_Buckets = tuple[int, tuple[int, ...]]

def has_avx2() -> bool: ...
def summarize(
    spans: Iterable[tuple[int, int, str]], use_avx2: bool, /
) -> tuple[_Statistics, _Buckets, _Buckets]: ...
