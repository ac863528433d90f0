"""Gives this peer's schemas to others, and fetches theirs."""

from __future__ import annotations

import threading
from typing import Any

from zswarm.errors import RemoteError, ZswarmError
from zswarm.runtime.engine import Engine
from zswarm.runtime.rpc import SCHEMA_TOPIC, RpcService
from zswarm.wire.base import Malformed
from zswarm.wire.schema import Schema

_CACHED_SCHEMAS = 4


class SchemaExchange:
    """Turns a schema's digest, which is all that peers announce, into the schema itself.

    An auxiliary peer needs the schema to reduce, and an error needs it to say how two models
    differ. There is one for each swarm, and any thread may call it.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._rpc = engine.service(RpcService)
        self._lock = threading.Lock()
        self._published: dict[str, Schema] = {}  # of the open averagers, by prefix
        self._cache: dict[str, Schema] = {}  # fetched, or of closed averagers; by digest
        self._rpc.handlers[SCHEMA_TOPIC] = self._answer

    def publish(self, prefix: str, schema: Schema | None) -> None:
        """Serve an averager's schema. An auxiliary averager may have none."""
        if schema is not None:
            with self._lock:
                self._published[prefix] = schema

    def withdraw(self, prefix: str) -> None:
        """Move a closed averager's schema to the cache, as a peer that differed may yet ask."""
        with self._lock:
            if (schema := self._published.pop(prefix, None)) is not None:
                self._add_to_cache(schema)

    def fetch(self, peers: list[str], digest: str, timeout: float | None = None) -> Schema:
        """Ask these peers in turn, each for `timeout` seconds. Never call on the I/O thread.

        Raises `RemoteError` if none of them gives a schema with this digest.
        """
        if (known := self._cache.get(digest)) is not None:
            return known
        problem = "nobody has it"
        for peer in peers:
            try:
                seconds = timeout or self._engine.peer_timeout
                data = self._rpc.request(peer, SCHEMA_TOPIC, digest, seconds)
                schema = Schema.decode(data if isinstance(data, bytes) else b"")
            except (ZswarmError, Malformed) as error:
                problem = str(error)
                continue
            if schema.digest == digest:
                with self._lock:
                    self._add_to_cache(schema)
                return schema
        raise RemoteError(f"could not learn the group's schema: {problem}")

    def stop(self, error: BaseException) -> None:
        """Nothing to do: a fetch waits in `RpcService`, which fails it."""

    def _add_to_cache(self, schema: Schema) -> None:
        self._cache[schema.digest] = schema
        if len(self._cache) > _CACHED_SCHEMAS:
            del self._cache[next(iter(self._cache))]

    def _answer(self, sender: str, digest: Any) -> bytes | None:
        with self._lock:
            schemas = [*self._published.values(), *self._cache.values()]
        return next((schema.encode() for schema in schemas if schema.digest == digest), None)
