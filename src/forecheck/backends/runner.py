"""A loaded model, as the decode loop and a proposer use it."""

import threading
from typing import NamedTuple

from forecheck.backends.costs import CostModel
from forecheck.backends.kv_cache import KVCacheManager
from forecheck.backends.protocol import Backend


class BackgroundLoad:
    """The progress of weights that another thread reads. The model cannot run until `is_done` is set."""

    def __init__(self) -> None:
        self.is_done, self.has_failed = threading.Event(), False


class ModelRunner(NamedTuple):
    backend: Backend
    kv_cache: KVCacheManager
    costs: CostModel
    supports_trees: bool  # whether one pass can verify several branches of a draft
    loading: BackgroundLoad | None = None  # set if its weights may not have arrived yet
