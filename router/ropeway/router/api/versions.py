"""Translates between the fingerprints that callers see and the versions that a fleet's workers run."""

from collections import Counter
from collections.abc import Collection

from ropeway.protos import inference_pb2 as api
from ropeway.protos import link_pb2
from ropeway.router.requests.pin import Pin
from ropeway.router.text.fingerprint import Fingerprints
from ropeway.router.workers.fleet import Fleet


class Versions:
    def __init__(self, fleet: Fleet, fingerprints: Fingerprints) -> None:
        self._fleet = fleet
        self._fingerprints = fingerprints

    def commonest(self, adapter: str = "", digest: str = "") -> str:
        """Return the public fingerprint of most ready workers, of those with any adapter that is given, or else ""."""
        holders = [each for each in self._fleet.ready() if each.adapters.get(adapter, "") == digest]
        counts = Counter(each.welcome.fingerprint for each in reversed(holders))  # A tie goes to the last to join.
        return self._fingerprints.public(counts.most_common(1)[0][0], digest) if counts else ""

    def public(self, pin: Pin) -> str:
        """Return the public fingerprint of the version that answers, or "" if no worker has been chosen."""
        return "" if pin.fingerprint is None else self._fingerprints.public(pin.fingerprint, pin.adapter)

    def statuses(self) -> list[api.WorkerStatus]:
        statuses = self._fleet.statuses()
        for status in statuses:
            status.fingerprint = self._fingerprints.public(status.fingerprint)
        return statuses

    def pin_for(self, public: str, adapter: str, digests: Collection[str], is_resumed: bool) -> Pin | None:
        """Find the version that a caller names, with one of the adapter's `digests`.

        A worker that is leaving may finish an answer, but new ones would keep it from ever ending.
        """
        workers = self._fleet.ready() + (self._fleet.leaving() if is_resumed else [])
        versions = dict.fromkeys((each.welcome.fingerprint, each.adapters.get(adapter, "")) for each in workers)
        for fingerprint, digest in versions:
            if digest in digests and self._fingerprints.matches(public, fingerprint, digest):
                return Pin(fingerprint, digest, is_final=True)
        return None

    def welcomes_for(self, pin: Pin) -> list[link_pb2.Welcome]:
        """Return those of the pin's version, whose limits alone apply to it. There are none if it is not set."""
        if pin.fingerprint is None:
            return []
        workers = self._fleet.ready() + self._fleet.leaving()
        return [each.welcome for each in workers if each.welcome.fingerprint == pin.fingerprint]
