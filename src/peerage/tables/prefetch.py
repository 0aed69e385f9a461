"""Row prefetching for memory-mapped tables on Linux. It uses `madvise`, which the kernel may ignore."""

import mmap
import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

if sys.platform == "linux":
    import resource

    from peerage.ops.hugepages import madvise

# A call with at least this many rows first reads a sample of them, to detect page faults early.
_MIN_ROWS_TO_PROBE = 2048
_PROBE_COUNT = 16
# This many major page faults since the last call start prefetching. Fewer cost less than the system calls.
_MIN_FAULTS_TO_PREFETCH = 4
# Prefetching stops after this many rows, unless new page faults restart it.
_PREFETCH_ROW_BUDGET = 4096


def enable_row_prefetch(table: Any) -> None:
    """Disable readahead for a memory-mapped `table`, and prefetch the rows of each call concurrently."""
    if sys.platform == "linux":
        _advise_range(table.weight.data_ptr(), table.weight.nbytes, mmap.MADV_RANDOM)
        table.prefetch = _RowPrefetcher(table.weight.nbytes)


class _RowPrefetcher:
    """Starts all of a call's disk reads at once, which a gather's page faults would issue sequentially.

    This costs one system call per page, so it runs only while the process has major page faults, and only
    once per page.
    """

    def __init__(self, table_bytes: int) -> None:
        self._is_page_requested = np.zeros(table_bytes // mmap.PAGESIZE + 1, bool)
        self._fault_count, self._remaining_row_budget = _get_major_fault_count(), 0

    def __call__(self, weight: Tensor, rows: Tensor) -> None:
        if torch.compiler.is_compiling() or not weight.is_cpu:
            return
        if rows.numel() >= _MIN_ROWS_TO_PROBE:  # Too many rows to risk one page fault for each.
            weight.detach()[rows.flatten()[:: rows.numel() // _PROBE_COUNT].clamp(0, len(weight) - 1), 0]
        previous_count, self._fault_count = self._fault_count, _get_major_fault_count()
        new_faults = self._fault_count - previous_count
        if new_faults >= _MIN_FAULTS_TO_PREFETCH:
            self._remaining_row_budget = _PREFETCH_ROW_BUDGET
        if new_faults > rows.numel() // 4:  # The prefetched pages were evicted from the page cache.
            self._is_page_requested[:] = False
        if self._remaining_row_budget > 0:
            self._remaining_row_budget -= rows.numel()
            self._request_pages(weight, rows)

    def _request_pages(self, weight: Tensor, rows: Tensor) -> None:
        base_address, row_bytes = weight.data_ptr(), weight.shape[1] * weight.element_size()
        offsets = rows.clamp(0, len(weight) - 1).long().numpy().ravel() * row_bytes
        # The modulo keeps the index valid if the table was cast to a wider dtype after it was mapped.
        pages = offsets // mmap.PAGESIZE % len(self._is_page_requested)
        is_new = ~self._is_page_requested[pages]
        pages, first_indices = np.unique(pages[is_new], return_index=True)
        self._is_page_requested[pages] = True
        for offset in offsets[is_new][first_indices].tolist():
            _advise_range(base_address + offset, row_bytes, mmap.MADV_WILLNEED)


def _advise_range(address: int, size: int, advice: int) -> None:
    page_offset = address % mmap.PAGESIZE
    madvise(address - page_offset, size + page_offset, advice)


def _get_major_fault_count() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt
