"""Progress messages for passes over a dataset."""

import logging
from collections.abc import Iterable, Iterator

from peerage.data.documents import TextBlock
from peerage.utils.progress import ProgressLog

logger = logging.getLogger(__name__)


def track_progress(blocks: Iterable[TextBlock], action: str, total: int | None = None) -> Iterator[TextBlock]:
    """Yield `blocks`, and periodically log how many of their `total` characters have been consumed."""
    return ProgressLog(logger, action, "characters", total).track(blocks, lambda block: len(block.text))
