"""The child's side of two probes: what a CUDA context costs, and how much system RAM can be pinned."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from autosplit.adapters import cuda
from autosplit.adapters.child import Event

_BLOCK = 32 * 2**20  # a power of two, which PyTorch does not round
_BLOCK_SECONDS = 20.0


def run(request: dict[str, Any]) -> Iterator[Event]:
    torch = cuda.torch()
    torch.cuda.init()
    if request["probe"] == "context":
        yield {
            "torch": torch.__version__,
            "usable": [_usable_after_matmul(torch, card) for card in range(request["cards"])],
        }
        return
    torch.cuda.mem_get_info()  # creates the context now, so that a full card is not mistaken for the pinning limit
    blocks: list[Any] = []  # all stay allocated, because the limit applies to their total
    while (len(blocks) + 1) * _BLOCK <= request["bound"]:
        try:
            blocks.append(torch.empty(_BLOCK, dtype=torch.uint8, pin_memory=True))
        except RuntimeError:
            yield {"refused": True}
            return
        yield {"pinned": len(blocks) * _BLOCK, "timeout": _BLOCK_SECONDS}


def _usable_after_matmul(torch: Any, card: int) -> int | None:
    """Measure after a matrix product, because a CUDA context grows when kernels and cuBLAS are loaded."""
    with suppress(RuntimeError):
        square = torch.ones((256, 256), dtype=torch.half, device=card)
        (square @ square).softmax(-1)
        torch.cuda.synchronize(card)
        return cuda.usable_bytes(card)
    return None
