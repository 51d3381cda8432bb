"""CRC32C, which event files use: by the C module if it was compiled, else by NumPy."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Buffer = bytes | NDArray[np.uint8]

try:
    from otel_ml.store._crc32c import crc32c

    def crc32c_each(chunks: Sequence[bytes], /) -> list[int]:
        return list(map(crc32c, chunks))

except ImportError:
    from otel_ml.store._crc32c_numpy import crc32c, crc32c_each

__all__ = ["Buffer", "crc32c", "crc32c_each"]
