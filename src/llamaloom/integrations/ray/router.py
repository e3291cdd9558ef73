"""Prefix affinity behind Ray Serve's `RequestRouter` hooks."""

from __future__ import annotations

import weakref
from collections import Counter
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from llamaloom.integrations.ray.affinity import Affinity, home_of

# Ray moves down the ranks when a replica takes 0.1 s to report its queue, and then waits twice as
# long. A replica that is merely busy should keep its requests.
_TRIES = 3


class PrefixRouter(RequestRouter):  # type: ignore[misc]
    """Routes on the `prefix` keyword of a call, which holds `prefix_keys`, and on `home`.

    It counts load itself. Ray's count rises only once a request is sent, which would put the
    whole of a burst on one replica.
    """

    def initialize_state(self, **kwargs: Any) -> None:
        self._affinity: Affinity[ReplicaID] = Affinity(kwargs["imbalance"])
        self._ongoing: dict[str, ReplicaID] = {}
        # Ray reports nothing for a request that is cancelled before it is sent. It only drops it.
        self._unsent: weakref.WeakValueDictionary[str, PendingRequest]
        self._unsent = weakref.WeakValueDictionary()
        self._chosen: dict[str, ReplicaID] = {}

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if pending_request is None or not candidate_replicas:
            return [candidate_replicas]
        # Without this, Ray asks again at once for as long as every replica is full.
        pending_request.routing_context.should_backoff = True
        request, keys = _read(pending_request)
        self._chosen = {
            other: replica
            for other, replica in self._chosen.items()
            if other in self._unsent and other != request
        }
        counts = Counter([*self._ongoing.values(), *self._chosen.values()])
        replicas = {replica.replica_id: replica for replica in candidate_replicas}
        best, *rest = self._affinity.rank(keys, {name: counts[name] for name in replicas})
        if home := pending_request.kwargs.get("home"):
            # Only one replica has the stored response, so the request waits for that one.
            for name in replicas:
                if home_of(name.unique_id) == home:
                    best, rest = name, []
        self._affinity.remember(best, keys)
        self._unsent[request], self._chosen[request] = pending_request, best
        return [[replicas[name]] for name in [best] * _TRIES + rest]

    def on_request_routed(
        self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any
    ) -> None:
        request, keys = _read(pending_request)
        self._affinity.remember(replica_id, keys)
        # A quick request may have been reported complete already.
        if self._chosen.pop(request, None) is not None:
            self._ongoing[request] = replica_id

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._chosen.pop(internal_request_id, None)
        self._ongoing.pop(internal_request_id, None)


def _read(request: PendingRequest) -> tuple[str, list[bytes]]:
    return request.metadata.internal_request_id, request.kwargs.get("prefix", [])
