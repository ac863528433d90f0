"""A dialler that speaks the wire format by hand, to send what no transport would."""

import zmq

from tests.net.peers import PATIENCE
from zswarm.net.identity import Identity
from zswarm.net.secret import Secret
from zswarm.net.session import Session
from zswarm.wire.greeting import Hello, Proof, decode_link_message, encode_link_message
from zswarm.wire.link import Lane
from zswarm.wire.member import Member


class Raw:
    def __init__(self, context, peer, *, secret=None, client_keys=None, identity=None, **options):
        self.identity = identity or Identity()
        self.id = self.identity.peer_id
        self.card = self.identity.sign(Member(self.id))
        self.address = peer.address
        self.socket = context.socket(zmq.DEALER)
        self.socket.rcvtimeo = self.socket.sndtimeo = int(PATIENCE * 1000)
        self.socket.reconnect_ivl = 10**8
        for name, value in options.items():
            setattr(self.socket, name, value)
        if secret is not None:
            keys = Secret(secret)
            public, private = client_keys or (keys.client_public, keys.client_private)
            self.socket.curve_serverkey = keys.server_public
            self.socket.curve_publickey, self.socket.curve_secretkey = public, private
        self.socket.connect(peer.address)

    def hello(self, lane=Lane.CONTROL, card=None, expected=None):
        self.said = encode_link_message(
            Hello(lane, card or self.card, expected, self.address, bytes(16))
        )
        self.socket.send(self.said)

    def prove(self):
        welcome = self.hear()
        self.session = Session(self.identity, welcome.card, self.said, welcome.nonce, dialling=True)
        self.tell(Proof(self.session.proof))

    def greet(self, lane=Lane.CONTROL):
        self.hello(lane)
        self.prove()
        return self

    def tell(self, message, *payload):
        self.socket.send_multipart([encode_link_message(message), *payload])

    def hear(self):
        return decode_link_message(self.socket.recv_multipart()[0])
