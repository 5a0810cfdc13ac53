"""The KV caches of fused layers."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import mlx.core as mx

from mtplx.kernels.growth import spare_positions, spare_window_positions
from mtplx.kernels.interface import AppendOnlyCache, Arrays, Footprint, Run, Snapshot, copy_of


class PagedCache(AppendOnlyCache):
    """Some layers' keys and values, as attention.h lays them out. The kernel appends in place."""

    window: int | None = None

    def __init__(self, page: int, page_sizes: Sequence[int]) -> None:
        super().__init__()
        self._page = page
        self._start = 0  # the position in the first slot, which is past 0 only with a window
        self.pages = [mx.zeros((0, size), mx.float16) for size in page_sizes]
        # A scalar that each kernel takes and returns in place of the pages. They are up to date
        # once it has been evaluated.
        self.last_write = mx.array(0)
        self._buffers: Any = None

    def buffers(self, library: ModuleType) -> Any:
        """The pages as a kernel takes them. Call it before reading `last_write`."""
        if self._buffers is None:
            self._buffers = library.page_buffers(self.pages)
            self.last_write = mx.depends(self.last_write, self.pages)
        return self._buffers

    def _written(self, pages: mx.array) -> mx.array:
        """One layer's pages, for an operation that reads them."""
        written: mx.array = mx.depends(pages, self.last_write)
        return written

    def _finish_writes(self) -> None:
        """The pages are about to be replaced."""
        if self._buffers is not None:
            mx.eval(self.last_write)
            self._buffers = None

    @property
    def used_slots(self) -> int:
        return self.offset - self._start

    def reserve(self, rows: int) -> None:
        needed = -(-(self.offset + rows) // self._page)
        if needed > len(self.pages[0]):
            wanted = needed + self._spare_pages(self.offset + rows)
            self._finish_writes()
            for index in range(len(self.pages)):
                self._resize(index, self.pages[index], wanted)

    def _resize(self, index: int, kept: mx.array, wanted: int) -> None:
        """One layer's pages are copied at a time, so that the cache is never held twice."""
        held = len(kept)
        self.pages[index] = mx.pad(kept, [(0, wanted - held), (0, 0)])
        del kept  # so that the old buffer is freed below
        if held:
            mx.eval(self.pages[index])
            mx.clear_cache()  # or MLX keeps every outgrown size for reuse

    def _spare_pages(self, length: int) -> int:
        """One fewer than would fit, since the last page in use has spare positions too."""
        return spare_positions(length) // self._page - 1

    def keys_and_values(self, head_dim: int) -> list[mx.array]:
        """The first layer's, as MLX's attention takes them: [1, KV heads, used slots, head_dim]."""
        first = self._written(self.pages[0])
        pages = mx.unflatten(first, 1, (-1, 2, self._page * head_dim)).swapaxes(0, 1)
        keys = mx.unflatten(pages[:, :, 0], -1, (head_dim, self._page)).swapaxes(-1, -2)
        parts = [part.reshape(1, len(pages), -1, head_dim) for part in (keys, pages[:, :, 1])]
        return [part[:, :, : self.used_slots].astype(mx.float32) for part in parts]

    def arrays(self) -> list[mx.array]:
        return [*self.pages, self.last_write]

    def footprint(self) -> Footprint:
        return Footprint(sum(pages.shape[1] * pages.itemsize for pages in self.pages) // self._page)

    def snapshot(self, start: int) -> Snapshot:
        used = slice(start // self._page, -(-self.offset // self._page))
        return Snapshot(self._copies(used), {})

    def _copies(self, used: slice) -> Arrays:
        written = map(self._written, self.pages)
        return {str(index): copy_of(pages[used]) for index, pages in enumerate(written)}

    def restore(self, runs: Sequence[Run], state: Arrays) -> None:
        """A page that two runs share is whole in the later one."""
        page, self.offset = self._page, runs[-1].stop
        ends = [run.stop // page for run in runs[:-1]] + [-(-self.offset // page)]
        for index, empty in enumerate(self.pages):
            parts = [
                run.entries[str(index)][: end - run.start // page]
                for run, end in zip(runs, ends, strict=True)
            ]
            spare = mx.zeros((self._spare_pages(self.offset), empty.shape[1]), mx.float16)
            self.pages[index] = mx.concatenate([*parts, spare])


class PagedWindowCache(PagedCache):
    """A sliding window's pages. Old ones are dropped whenever the buffers are full.

    It is not a ring, where a rejected draft would overwrite an entry that is needed again.
    """

    window: int

    def __init__(self, page: int, page_sizes: Sequence[int], window: int) -> None:
        super().__init__(page, page_sizes)
        self.window, self._spare = window, spare_window_positions(window)

    def reserve(self, rows: int) -> None:
        if self.used_slots + rows > len(self.pages[0]) * self._page:
            confirmed = self.offset if self._mark is None else self._mark
            # A long chunk of prefill gets no spare room, so the next rows shrink the buffers again.
            self._move(
                self._window_start(confirmed), max(self.offset + rows, confirmed + self._spare)
            )

    def _window_start(self, end: int) -> int:
        """The start of the page that holds the first of the `window` entries before `end`."""
        return max(self._start, (end - self.window) // self._page * self._page)

    def _pages_from(self, start: int) -> slice:
        return slice((start - self._start) // self._page, -(-self.used_slots // self._page))

    def _move(self, start: int, stop: int) -> None:
        """Copy the entries from `start` on to new buffers, which reach to the position `stop`."""
        kept, wanted = self._pages_from(start), -(-(stop - start) // self._page)
        self._finish_writes()
        for index in range(len(self.pages)):
            self._resize(index, self.pages[index][kept], wanted)
        self._start = start

    def footprint(self) -> Footprint:
        positions = self.window + self._spare + 2 * self._page  # a page is part full at each end
        return Footprint(fixed=super().footprint().per_token * positions)

    def snapshot(self, start: int) -> Snapshot:
        return Snapshot({}, self._copies(self._pages_from(self._window_start(self.offset))))

    def restore(self, runs: Sequence[Run], state: Arrays) -> None:
        self.offset = runs[-1].stop
        self._start = (-(-self.offset // self._page) - len(state["0"])) * self._page
        spare = [(0, -(-self._spare // self._page)), (0, 0)]
        self.pages = [mx.pad(state[str(index)], spare) for index in range(len(self.pages))]
