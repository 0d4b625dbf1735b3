"""Two ways to put whole documents into sequences. Both give each sequence's documents by their numbers."""

import heapq
from bisect import bisect_left, insort
from collections.abc import Sequence


def spread_evenly(lengths: Sequence[int], sequences: int, seq_len: int) -> list[list[int]]:
    """Each document, largest first, goes to the emptiest sequence, or to a further one if it does not fit there."""
    placed: list[list[int]] = [[] for _ in range(sequences)]
    used = [(0, sequence) for sequence in range(sequences)]
    for number in _largest_first(lengths):
        if used[0][0] + lengths[number] > seq_len:
            heapq.heappush(used, (0, len(placed)))
            placed.append([])
        filled, sequence = used[0]
        heapq.heapreplace(used, (filled + lengths[number], sequence))
        placed[sequence].append(number)
    return placed


def pack_tightly(lengths: Sequence[int], sequences: int, seq_len: int) -> list[list[int]]:
    """Each document, largest first, goes to the fullest sequence that has room. With none, it opens a further one."""
    placed: list[list[int]] = [[] for _ in range(sequences)]
    rooms = [(seq_len, sequence) for sequence in range(sequences)]
    for number in _largest_first(lengths):
        if (tightest := bisect_left(rooms, (lengths[number], 0))) == len(rooms):
            rooms.append((seq_len, len(placed)))
            placed.append([])
        room, sequence = rooms.pop(tightest)
        insort(rooms, (room - lengths[number], sequence))
        placed[sequence].append(number)
    return placed


def _largest_first(lengths: Sequence[int]) -> list[int]:
    return sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
