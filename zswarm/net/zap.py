"""Admits only diallers that know the swarm's secret, by ZeroMQ's authentication protocol (ZAP)."""

from __future__ import annotations

import zmq

from zswarm.net import sockets
from zswarm.net.context import TransportContext
from zswarm.net.secret import Secret
from zswarm.net.sockets import EVENTS, POLLIN, Socket, option


class ZapHandler:
    """Makes the `Listener`'s socket a CURVE server, and checks the key of each dialler.

    Without a handler, CURVE admits anybody who knows the server's public key.
    """

    def __init__(self, context: TransportContext, secret: Secret, router: Socket) -> None:
        self._reactor, self._secret = context.reactor, secret
        self._socket = context.zmq_context.socket(zmq.REP)
        self._socket.bind("inproc://zeromq.zap.01")
        self._source = sockets.watch(context.reactor, self._socket, self._drain, 0)
        router.set(zmq.CURVE_SERVER, True)
        router.set(zmq.CURVE_SECRETKEY, secret.server_private)
        router.set(zmq.ZAP_DOMAIN, b"zswarm")

    def close(self) -> None:
        self._reactor.unwatch(self._source)
        self._socket.close(0)

    def _drain(self) -> bool:
        for _ in range(sockets.BATCH):
            if not option(self._socket, EVENTS) & POLLIN:
                return False
            version, request, _, _, _, mechanism, *keys = self._socket.recv_multipart()
            admitted = mechanism == b"CURVE" and self._secret.admits(keys[0])
            status = b"200" if admitted else b"400"
            self._socket.send_multipart([version, request, status, b"", b"", b""])
        return True
