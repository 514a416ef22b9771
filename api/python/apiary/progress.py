"""ProgressTracker: counts a run's samples through the DHT, in the records that hivemind's tracker reads and writes."""

import contextlib
import dataclasses
import math
import threading
import time
from collections.abc import Iterator
from typing import Any

from apiary._library import ApiaryError
from apiary.dht import DHT, get_dht_time

# Each record costs a signature, so quick steps do not each write one.
REPORT_PAUSE_S = 0.05
RATE_MIN = 1e-20


@dataclasses.dataclass
class LocalTrainingProgress:
    """One peer's record. Stock peers refuse any other types, even an int for a float."""

    peer_id: bytes
    epoch: int
    samples_accumulated: int
    samples_per_second: float
    time: float
    client_mode: bool


@dataclasses.dataclass
class GlobalTrainingProgress:
    epoch: int
    samples_accumulated: int
    target_batch_size: int
    num_peers: int
    num_clients: int
    eta_next_epoch: float
    next_fetch_time: float


def _read_record(value: Any) -> LocalTrainingProgress | None:
    fields = dataclasses.fields(LocalTrainingProgress)
    if not isinstance(value, dict) or any(type(value.get(field.name)) is not field.type for field in fields):
        return None
    record = LocalTrainingProgress(*(value[field.name] for field in fields))
    numbers = (record.epoch, record.samples_accumulated, record.samples_per_second, record.time)
    return record if all(0 <= number < math.inf for number in numbers) else None


class ProgressTracker:
    """Its two threads publish this peer's progress, and fetch that of the others. The options are hivemind's."""

    def __init__(
        self,
        dht: DHT,
        prefix: str,
        target_batch_size: int,
        *,
        client_mode: bool = False,
        min_refresh_period: float = 0.5,
        max_refresh_period: float = 10,
        default_refresh_period: float = 3,
        expected_drift_peers: float = 3,
        expected_drift_rate: float = 0.2,
        performance_ema_alpha: float = 0.1,
        metadata_expiration: float = 60,
    ) -> None:
        self.dht, self.target_batch_size = dht, target_batch_size
        self._key, self._subkey = f"{prefix}_progress", dht.sign_records()
        self._refresh_s = min_refresh_period, max_refresh_period, default_refresh_period
        self._drift, self._alpha = (expected_drift_peers, expected_drift_rate), performance_ema_alpha
        self._lifetime_s, self._expiration_time = metadata_expiration, 0.0
        self.local_progress = LocalTrainingProgress(dht.peer_id.to_bytes(), 0, 0, RATE_MIN, get_dht_time(), client_mode)
        self.has_fetched_this_epoch = False
        self._others: list[LocalTrainingProgress] = []
        self._fetched_time = self._epoch_began_time = get_dht_time()
        self._counted_epoch = -math.inf  # the last in which this peer has had samples
        self._mean_s_per_sample, self._rate_updates, self._timer_s = 0.0, 0, time.perf_counter()
        self._has_news, self._is_stopping = threading.Event(), threading.Event()
        self.fetch()
        self.has_fetched_this_epoch = True
        self._threads = [
            threading.Thread(target=work, name="apiary-progress", daemon=True) for work in (self._report, self._refresh)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def global_epoch(self) -> int:
        return max([self.local_progress.epoch, *(peer.epoch for peer in self._others if not peer.client_mode)])

    def _counts_itself(self) -> bool:
        return self._counted_epoch >= self.global_epoch - 1

    @property
    def level_peer_count(self) -> int:
        """The peers that will come to the next round. The record of a dead one soon falls behind."""
        least_epoch = self.global_epoch - 1
        return sum(peer.epoch >= least_epoch for peer in self._others) + self._counts_itself()

    @property
    def global_progress(self) -> GlobalTrainingProgress:
        epoch, fetched_time = self.global_epoch, self._fetched_time
        peers = self._others + [self.local_progress] * self._counts_itself()
        level = [peer for peer in peers if peer.epoch == epoch]
        now = max(fetched_time, self.local_progress.time)
        samples = sum(peer.samples_accumulated for peer in level)
        # A peer whose record is of the last epoch has most likely begun this one together with this peer.
        unreported = sum(
            max(now - (peer.time if peer.epoch == epoch else self._epoch_began_time), 0) * peer.samples_per_second
            for peer in peers
            if peer.epoch == epoch or (peer.epoch == epoch - 1 and not self.has_fetched_this_epoch)
        )
        rate = sum(peer.samples_per_second for peer in peers) + RATE_MIN
        left_s = max(self.target_batch_size - samples - unreported, 0) / rate
        least_s, most_s, default_s = self._refresh_s
        most_peers = max(len(peers) + self._drift[0], len(peers) * (1 + self._drift[1]), 1)
        pause_s = min(max(left_s * len(peers) / most_peers, least_s), most_s) if peers else default_s
        clients = sum(peer.client_mode for peer in peers)
        return GlobalTrainingProgress(
            epoch, samples, self.target_batch_size, len(peers), clients, now + left_s, fetched_time + pause_s
        )

    @property
    def ready_to_update_epoch(self) -> bool:
        progress = self.global_progress
        return progress.epoch > self.local_progress.epoch or get_dht_time() >= progress.eta_next_epoch

    def report_local_progress(self, local_epoch: int, samples_accumulated: int) -> None:
        before, now_s = self.local_progress, time.perf_counter()
        rate, added = before.samples_per_second, samples_accumulated - before.samples_accumulated
        if added > 0:
            self._mean_s_per_sample += self._alpha * ((now_s - self._timer_s) / added - self._mean_s_per_sample)
            self._rate_updates += 1
            rate = (1 - (1 - self._alpha) ** self._rate_updates) / max(self._mean_s_per_sample, RATE_MIN)
            self._counted_epoch = local_epoch
        if local_epoch != before.epoch:
            self.has_fetched_this_epoch, self._epoch_began_time = False, get_dht_time()
        self._timer_s = now_s
        self.local_progress = dataclasses.replace(
            before,
            epoch=int(local_epoch),
            samples_accumulated=int(samples_accumulated),
            samples_per_second=float(rate),
            time=get_dht_time(),
        )
        self._has_news.set()

    @contextlib.contextmanager
    def pause_updates(self) -> Iterator[None]:
        """The time within does not count towards this peer's rate."""
        began_s = time.perf_counter()
        try:
            yield
        finally:
            self._timer_s = min(self._timer_s + time.perf_counter() - began_s, time.perf_counter())

    def fetch(self) -> None:
        epoch = self.local_progress.epoch
        found = self.dht.get(self._key, latest=True)
        entries = found.value if found and isinstance(found.value, dict) else {}
        records = (
            _read_record(getattr(entry, "value", None)) for subkey, entry in entries.items() if subkey != self._subkey
        )
        self._others, self._fetched_time = [record for record in records if record], get_dht_time()
        self.has_fetched_this_epoch |= epoch == self.local_progress.epoch

    def _store(self, value: object) -> None:
        self._expiration_time = max(get_dht_time() + self._lifetime_s, math.nextafter(self._expiration_time, math.inf))
        self.dht.store(self._key, value, self._expiration_time, self._subkey)

    def _report(self) -> None:
        with contextlib.suppress(ApiaryError):  # the DHT has been shut down
            while not self._is_stopping.wait(REPORT_PAUSE_S):
                self._has_news.wait(self._lifetime_s / 2)
                self._has_news.clear()
                if self._counts_itself():
                    self._store(dataclasses.asdict(self.local_progress))
            if self._expiration_time:
                self._store(None)

    def _refresh(self) -> None:
        with contextlib.suppress(ApiaryError):
            while not self._is_stopping.wait(min(self._refresh_s[0], REPORT_PAUSE_S)):
                if get_dht_time() >= self.global_progress.next_fetch_time:
                    self.fetch()

    def shutdown(self, timeout: float | None = None) -> None:
        """Tells the others that this peer has left."""
        self._is_stopping.set()
        self._has_news.set()
        for thread in self._threads:
            thread.join(timeout)
