"""Progress messages on the `minigpt` logger, which the commands send to standard error."""

import logging
import time
from datetime import timedelta

log = logging.getLogger("minigpt")
_LOG_INTERVAL_S = 5


class ProgressReporter:
    def __init__(self, token_count: int) -> None:
        self._total_token_count, self._processed_token_count = token_count, 0
        self._start_time = self._last_log_time = time.perf_counter()

    def record_tokens(self, token_count: int) -> bool:
        """Count processed tokens. Return True if the next progress message is due."""
        self._processed_token_count += token_count
        return time.perf_counter() - self._last_log_time > _LOG_INTERVAL_S

    def log_progress(self, status: str) -> None:
        self._last_log_time = time.perf_counter()
        if not self._processed_token_count:
            log.info(status)
            return
        rate = self._processed_token_count / (self._last_log_time - self._start_time)
        left = timedelta(seconds=round((self._total_token_count - self._processed_token_count) / rate))
        log.info(f"{status}  {rate:,.0f} tokens/s  {left} left")
