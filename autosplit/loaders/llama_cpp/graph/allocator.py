"""ggml's allocator for compute buffers, `ggml_dyn_tallocr` in ggml-alloc.c."""

from __future__ import annotations

from bisect import bisect_left

ALIGNMENT = 128
Span = tuple[int, int]  # a tensor or a hole in the buffer: its offset and its size
NO_SPAN: Span = (0, 0)


class Allocator:
    """A tensor goes into the smallest hole that fits, or else at the end."""

    def __init__(self, *, exact_fits: bool = True) -> None:
        """Without `exact_fits`, a tiny tensor is taken to lie in every hole, so a tensor of the hole's size misses."""
        self.holes: list[Span] = []
        self.end = self.peak = 0
        self.last_choice = -1  # the hole that the last tensor went into, or -1 for the end
        self._spare = 0 if exact_fits else 1

    def allocate(self, size: int) -> Span:
        if not size:
            return NO_SPAN
        size += -size % ALIGNMENT
        holes, least, best, best_room = self.holes, size + self._spare, -1, 0
        for position, (_, room) in enumerate(holes):
            if room >= least and (best < 0 or room <= best_room):
                best, best_room = position, room
        self.last_choice = best
        if best < 0:
            self.end += size
            self.peak = max(self.peak, self.end)
            return self.end - size, size
        offset = holes[best][0]
        if best_room > size:
            holes[best] = (offset + size, best_room - size)
        else:
            del holes[best]
        return offset, size

    def free(self, span: Span) -> None:
        offset, size = span
        if not size:
            return
        holes = self.holes
        position = bisect_left(holes, span)
        if position < len(holes) and holes[position][0] == offset + size:
            size += holes.pop(position)[1]
        if position and holes[position - 1][0] + holes[position - 1][1] == offset:
            position -= 1
            offset, before = holes.pop(position)
            size += before
        if offset + size == self.end:
            self.end = offset
        else:
            holes.insert(position, (offset, size))
