"""`Affinity` as a router of Ray Serve, whose own router by prefix can't be imported without vLLM."""

from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from llmctl.serve.replicas.affinity import Affinity


class PrefixRouter(RequestRouter):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._affinity = Affinity[ReplicaID]()

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        replicas = {each.replica_id: each for each in candidate_replicas}
        loads = {name: self.replica_queue_len_cache.get(name) or 0 for name in replicas}
        keys = pending_request.kwargs.get("keys", ()) if pending_request else ()
        return [[replicas[name]] for name in self._affinity.rank(keys, loads)] if replicas else []
