"""Swarms with an owner: invited peers on real sockets, each on a machine of its own."""

import contextlib
import hashlib
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
import torch
import zmq
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from msgspec.structs import replace

from tests.averaging import LARGE, assert_averaged, muted, outcomes, step_all
from tests.net.raw import Raw
from tests.net.wiretap import ATTACKS, Wiretap
from tests.waiting import PATIENCE, until
from zswarm import (
    AuthError,
    ConfigError,
    DataLoader,
    JoinError,
    Optimizer,
    RemoteError,
    Swarm,
    keys,
)
from zswarm.net.identity import Identity
from zswarm.net.invitation import OwnerKey
from zswarm.net.secret import Secret, invitation_text
from zswarm.net.stream import stream
from zswarm.protocol.membership import MemberRevoked
from zswarm.wire.gossip import Gossip
from zswarm.wire.greeting import MAGIC, Revoked
from zswarm.wire.link import Send
from zswarm.wire.member import Member, Revocation

NEVER = 1000.0  # no test waits out a peer's silence


class Members:
    """Starts peers. Each `machine` has its own folder of revocations, which outlives them."""

    def __init__(self, stack, folder, monkeypatch):
        self._stack, self._folder, self._monkeypatch = stack, folder, monkeypatch
        self.owner_key = keys.generate_owner_key()

    def on(self, machine):
        self._monkeypatch.setenv("ZSWARM_STATE_DIR", str(self._folder / machine))

    def key(self, name):
        self.on("printer")
        return self.owner_key if name == "owner" else keys.invite(self.owner_key, name)

    def start(self, member, *peers, machine=None, **options):
        key = self.key(member)
        self.on(machine or member)
        options = {"peer_timeout": NEVER, "shared_memory": False, **options}
        swarm = Swarm([peer.address for peer in peers], secret=key, **options)
        return self._stack.enter_context(swarm)

    def swarm(self, *names, **options):
        first = self.start(names[0], **options)
        swarms = [first, *(self.start(name, first, **options) for name in names[1:])]
        for swarm in swarms:
            swarm.wait_for_peers(len(names) - 1)
        return swarms

    def remembers(self, machine, name):
        self.on(machine)
        return name in keys.describe_key(self.owner_key).revoked


@pytest.fixture
def members(stack, tmp_path, monkeypatch):
    return Members(stack, tmp_path, monkeypatch)


def listed(swarm):
    return sorted(peer.member for peer in swarm.peers())


def defiant(swarm):
    """As a changed program would, the peer takes no notice of being revoked."""
    swarm.engine.on(MemberRevoked, lambda action: None)
    return swarm


def tell(sender, receiver, message):
    """Send a message of the protocol, and wait until it has been handled."""
    receiver.on("echo", lambda peer, value: value)
    sender.engine.query(lambda _: sender.engine.transport.perform(Send(receiver.peer_id, message)))
    sender.request(receiver.peer_id, "echo", None)


def test_each_peer_is_known_by_its_invited_name_and_one_invitation_runs_several(members, team):
    owner, alice, again = members.swarm("owner", "alice", "alice")
    assert listed(owner) == ["alice", "alice"] and listed(alice) == ["alice", "owner"]
    assert (alice.member, owner.member) == ("alice", "owner")
    group = team([owner, alice, again], size=LARGE)
    assert_averaged(group, step_all(group))


def test_peers_of_a_shared_secret_have_no_member(stack):
    key = keys.generate_key()
    first = stack.enter_context(Swarm(secret=key))
    second = stack.enter_context(Swarm(first.address, secret=key, name="alice/pc"))
    assert [peer.member for peer in second.peers()] == [None] and second.member is None
    with pytest.raises(ConfigError, match="keygen --owner"):
        first.revoke("alice")


def test_the_addresses_of_an_invitation_serve_when_none_are_given(members, stack):
    owner = members.start("owner")
    invitation = keys.invite(members.owner_key, "alice", owner.address)
    assert listed(stack.enter_context(Swarm(secret=invitation))) == ["owner"]


def test_an_invitation_of_another_swarm_is_named(members):
    foreign = keys.invite(keys.generate_owner_key(), "alice")
    with pytest.raises(AuthError, match="belongs to another swarm"):
        Swarm(members.start("owner").address, secret=foreign)


@pytest.mark.parametrize("changed", [False, True], ids=["as released", "defiant"])
def test_a_member_revoked_in_a_round_is_out_and_the_others_agree(members, team, changed):
    owner, *swarms, mallory = members.swarm("owner", "alice", "bob", "carol", "mallory")
    *honest, bad = team([*swarms, defiant(mallory) if changed else mallory], size=LARGE)
    with muted(mallory):
        steps, doomed = [member.start() for member in honest], bad.start()
        for member in honest:
            member.wait_for_round()
        owner.revoke("Mallory")
        results = outcomes(steps)
    assert_averaged(honest, results)
    assert set(results[0].peers) == {member.id for member in honest}
    assert all(result.attempts > 1 for result in results) and bad.untouched
    assert all(swarm.revoked() == ["mallory"] for swarm in swarms)
    if not changed:
        with pytest.raises(AuthError, match="owner has revoked the invitation of 'mallory'"):
            doomed.result(PATIENCE)
        with pytest.raises(AuthError, match="revoked"):
            mallory.peers()


def test_a_run_goes_on_without_a_revoked_trainer_and_counts_each_sample_once(members):
    owner, *swarms = members.swarm("owner", "alice", "bob", "mallory", peer_timeout=10)
    inputs = torch.randn(1024, 4, generator=torch.Generator().manual_seed(0))

    def train(swarm):
        model = torch.nn.Linear(4, 1)
        sgd = torch.optim.SGD(model.parameters(), lr=0.1)
        options = {"run_id": "run", "target_batch_size": 64, "min_group_size": 2}
        with Optimizer(swarm, sgd, model=model, **options) as opt:
            for batch in DataLoader(opt, inputs, batch_size=8, epochs=1):
                if swarm.member == "mallory" and not revoked.is_set():
                    owner.revoke("mallory")  # it holds samples that it will never deliver
                    revoked.set()
                assert revoked.wait(PATIENCE)
                opt.zero_grad()
                model(batch).square().mean().backward()
                opt.step()
        return opt.total_samples, model.weight.tolist()

    revoked = threading.Event()
    with ThreadPoolExecutor(3) as pool:
        alice, bob, mallory = (pool.submit(train, swarm) for swarm in swarms)
        assert isinstance(mallory.exception(2 * PATIENCE), AuthError)
        assert alice.result(2 * PATIENCE) == bob.result(2 * PATIENCE)
    assert alice.result()[0] == len(inputs)


def test_a_revoked_member_stays_out_after_the_whole_swarm_restarts(members):
    swarms = members.swarm("owner", "alice", "mallory")
    swarms[0].revoke("mallory")
    until(lambda: members.remembers("alice", "mallory"))
    for swarm in swarms:
        swarm.close()
    alice = members.start("alice")
    with pytest.raises(AuthError, match="revoked the invitation of 'mallory'"):
        members.start("mallory", alice)
    assert listed(alice) == []


def test_a_peer_that_was_away_refuses_it_from_the_moment_that_it_has_joined(members):
    owner = members.start("owner")
    owner.revoke("mallory")
    away = members.start("bob", owner)
    with pytest.raises(AuthError, match="revoked"):
        members.start("mallory", away)


def test_a_peer_that_took_it_in_while_cut_off_cannot_bring_it_back(members):
    owner = members.start("owner")
    owner.revoke("mallory")
    away, mallory = members.swarm("bob", "mallory")
    seen = []
    owner.watch("any", lambda: seen.extend(listed(owner)))
    defiant(mallory)
    away.connect(owner.address)
    until(lambda: listed(away) == ["owner"] and listed(owner) == ["bob"])
    assert "mallory" not in seen
    until(lambda: members.remembers("bob", "mallory"))


def test_a_revoked_listener_is_refused_as_an_initial_peer(members):
    mallory = members.start("mallory")
    members.on("owner")
    keys.revoke(members.owner_key, "mallory")
    with pytest.raises(JoinError, match="member that listens there is revoked"):
        members.start("owner", mallory, join_timeout=1)


def test_older_news_takes_no_revocation_back(members):
    owner, alice, bob, mallory = members.swarm("owner", "alice", "bob", "mallory")
    owner.revoke("eve")
    older = Secret(members.owner_key).owner_key.revoke("eve")
    defiant(mallory)
    owner.revoke("mallory")
    until(lambda: "mallory" in alice.revoked())
    card = mallory.engine.query(lambda peer: peer.membership.publish() or peer.view.me)
    tell(bob, alice, Gossip(members=(card,), revocations=(older,), repair=True))
    assert alice.revoked() == ["eve", "mallory"] and listed(alice) == ["bob", "owner"]


def test_a_machine_that_returns_with_an_older_list_takes_nothing_back(members):
    members.on("bob")
    keys.revoke(members.owner_key, "eve")
    owner = members.start("owner")
    owner.revoke("mallory")
    bob = members.start("bob", owner)
    assert bob.revoked() == ["eve", "mallory"]
    until(lambda: owner.revoked() == ["eve", "mallory"])
    for listener in (owner, bob):
        with pytest.raises(AuthError, match="revoked"):
            members.start("mallory", listener)


def test_a_revocation_from_another_swarm_counts_for_nothing(members):
    alice, mallory = members.swarm("alice", "mallory")
    foreign = Secret(keys.generate_owner_key()).owner_key.revoke("alice")
    tell(mallory, alice, Gossip(revocations=(foreign,)))
    assert alice.running and alice.stats()["malformed"] == 1


def test_all_peers_of_a_member_are_out_and_its_clients_find_another_relay(members):
    # What was sent through the lost relays is repeated after a beat, a fifth of this timeout.
    owner, relay, other = members.swarm("owner", "mallory", "mallory", peer_timeout=5)
    alice, bob, hidden = (
        members.start(name, relay, client_mode=True, peer_timeout=5)
        for name in ("alice", "bob", "mallory")
    )
    alice.wait_for_peers(5)
    defiant(relay)
    owner.revoke("mallory")
    until(lambda: listed(alice) == ["bob", "owner"] and not other.running)
    until(lambda: not hidden.running)
    until(lambda: alice.engine.peer.view.card(bob.peer_id).relays == (owner.peer_id,))
    bob.on("echo", lambda sender, value: value)
    assert alice.request(bob.peer_id, "echo", 1) == 1


def test_a_relay_that_has_not_heard_brings_nothing_from_a_revoked_member(members):
    relay = members.start("relay")
    alice, mallory = (members.start(name, relay, client_mode=True) for name in ("alice", "mallory"))
    heard = []
    alice.on("note", lambda sender, value: heard.append(value))
    mallory.request(alice.peer_id, "note", "before")
    revocation = Secret(members.owner_key).owner_key.revoke("mallory")
    alice.engine.query(lambda peer: peer.view.revoked.update(mallory=revocation))
    forwarded = relay.stats()["relayed_bytes"]
    mallory.send(alice.peer_id, "note", "after" * 1000)
    until(lambda: relay.stats()["relayed_bytes"] > forwarded + 5000)
    relay.request(alice.peer_id, "note", "last")
    assert heard == ["before", "last"]


def test_a_link_whose_peer_never_entered_the_view_ends_too(members, stack):
    owner = members.start("owner")
    key = members.key("mallory")
    context = stack.enter_context(zmq.Context())
    identity = Identity(Secret(key).invitation)
    hidden = Raw(context, owner, secret=key, identity=identity, linger=0)
    stack.callback(hidden.socket.close)
    hidden.hello(card=identity.sign(Member(identity.peer_id, name="mallory/x")))
    hidden.prove()
    until(lambda: owner.stats()["connections"] == 1)
    owner.revoke("mallory")
    assert owner.stats()["connections"] == 0
    assert b"Revoked" in hidden.session.receiving.open(hidden.socket.recv(), None)[0]


class Interceptor:
    """A former member on the path. With the swarm's CURVE keys, it ends CURVE at both sides."""

    def __init__(self, key, context):
        secret = Secret(key)
        self.near, self.far = context.socket(zmq.DEALER), context.socket(zmq.DEALER)
        self.near.curve_server, self.near.curve_secretkey = True, secret.server_private
        self.far.curve_serverkey = secret.server_public
        self.far.curve_publickey = secret.client_public
        self.far.curve_secretkey = secret.client_private
        self.address = f"tcp://127.0.0.1:{self.near.bind_to_random_port('tcp://127.0.0.1')}"
        self.seen, self.alter = [], lambda frames: frames

    def pass_on(self):
        for source, sink in ((self.near, self.far), (self.far, self.near)):
            while source.poll(0):
                self.seen += (frames := source.recv_multipart())
                with contextlib.suppress(zmq.Again):
                    sent = self.alter(frames) if source is self.near else frames
                    sink.send_multipart(sent, zmq.DONTWAIT)

    def close(self):
        self.near.close(0)
        self.far.close(0)


def test_on_the_path_a_revoked_member_reads_and_alters_nothing(members, stack):
    stolen, owner = members.key("mallory"), members.start("owner")
    owner.revoke("mallory")
    path = Interceptor(stolen, stack.enter_context(zmq.Context()))
    stack.callback(path.close)
    path.far.connect(owner.address)
    alice, heard = members.start("alice"), []
    owner.on("note", lambda sender, value: heard.append(value))
    alice.connect(path.address)
    until(lambda: path.pass_on() or listed(alice) == ["owner"])
    alice.send(owner.peer_id, "note", "a plain letter")
    until(lambda: path.pass_on() or heard)
    readable = [frame for frame in path.seen if frame.startswith(MAGIC)]
    assert len(readable) == 3 < len(path.seen)  # the greeting, and no more
    assert not any(b"plain letter" in frame or b"Gossip" in frame for frame in path.seen)

    path.alter = lambda frames: [frames[0][:-1] + bytes([frames[0][-1] ^ 1]), *frames[1:]]
    alice.send(owner.peer_id, "note", "a second letter")
    until(lambda: path.pass_on() or owner.stats()["malformed"])
    assert heard == ["a plain letter"]


def test_on_the_path_it_reads_and_alters_no_tensor(members, stack, team, monkeypatch):
    monkeypatch.setattr(stream, "_SEALED_PIECE", 16384)  # so that every chunk has several frames
    tap = stack.enter_context(contextlib.closing(Wiretap()))
    owner = members.start("owner", listen="127.0.0.1:0", announce=tap.address)
    tap.target = owner.engine.transport._listener.bound.port
    owner.revoke("mallory")

    def alter_once(one, two):
        tap.attack = None
        return ATTACKS["changed"](one, two)

    tap.attack = True, alter_once  # before a stream opens
    alice = members.start("alice", owner, client_mode=True)
    group = team([owner, alice], size=LARGE, bandwidth=1000)
    plain = group[1].tensor[1000:1004].numpy().tobytes()
    results = step_all(group)
    assert_averaged(group, results)
    assert tap.attacks_made
    assert "altered on its way" in str(results[0].setbacks)
    # Streams leave CURVE, so this is all that the swarm's common keys would show.
    assert tap.streams and not any(plain in recording.data for recording in tap.recordings)


def test_a_member_can_neither_invite_nor_revoke(members):
    _, alice, mallory = members.swarm("owner", "alice", "mallory")
    key = members.key("mallory")
    with pytest.raises(ConfigError, match="only the swarm's owner can invite"):
        keys.invite(key, "friend")
    with pytest.raises(ConfigError, match="only the swarm's owner can revoke"):
        mallory.revoke("alice")
    invitation = Secret(key).invitation
    forgeries = (OwnerKey(invitation.private_key).revoke("owner").signature, invitation.signature)
    for count, signature in enumerate(forgeries, 1):
        tell(mallory, alice, Gossip(revocations=(Revocation("owner", signature),)))
        assert alice.stats()["malformed"] == count
    assert alice.revoked() == [] and listed(alice) == ["mallory", "owner"]


def forged_cards(invitation, victim):
    """Cards, each signed by its own peer, that the holder of `invitation` can make."""

    def card(identity, name, certificate=...):
        if certificate is not ...:
            identity._certificate = certificate
        return identity.sign(Member(identity.peer_id, name=name, incarnation=1))

    own_owner = OwnerKey(invitation.private_key)
    yield card(Identity(), "alice/pc")
    yield card(Identity(invitation), "alice/pc")
    yield card(Identity(replace(invitation, name="alice")), "alice/pc")
    yield card(Identity(own_owner.invite("friend")), "friend/pc")
    yield card(Identity(invitation), "alice/pc", victim.certificate)
    yield replace(victim, incarnation=99, certificate=invitation.certify(victim.key))


def test_a_member_cannot_appear_under_another_name(members, stack):
    owner, alice, mallory = members.swarm("owner", "alice", "mallory")
    key, context = members.key("mallory"), stack.enter_context(zmq.Context())
    for card in forged_cards(Secret(key).invitation, alice.engine.peer.view.me):
        before = owner.stats()["malformed"]
        tell(mallory, owner, Gossip(members=(card,)))
        assert owner.stats()["malformed"] == before + 1
        raw = Raw(context, owner, secret=key, linger=0)
        with raw.socket:
            raw.hello(card=card)
            until(lambda before=before: owner.stats()["malformed"] == before + 2)
    assert listed(owner) == ["alice", "mallory"]
    impostor = members.start("mallory", owner, name="alice/pc")
    assert until(lambda: owner.label(impostor.peer_id) == "mallory/alice/pc")


def test_a_forged_notice_does_not_stop_a_member(members):
    alice, mallory = members.swarm("alice", "mallory")
    notice = Revoked(Revocation("alice", bytes(64)))
    link = mallory.engine.transport._pool.chosen[0][alice.peer_id]
    mallory.engine.query(lambda _: link.send_link_message(notice))
    until(lambda: alice.stats()["malformed"])
    assert alice.running


def test_a_revoked_peer_cannot_be_asked_for_anything(members):
    owner, mallory = members.swarm("owner", "mallory")
    defiant(mallory).on("weights", lambda sender, value: torch.ones(1))
    owner.revoke("mallory")
    with pytest.raises(RemoteError, match="not a live peer"):
        owner.request(mallory.peer_id, "weights", None)


def test_a_damaged_note_on_disk_is_reported_and_the_others_hold(members, tmp_path, caplog):
    members.on("owner")
    keys.revoke(members.owner_key, "eve")
    (damaged,) = tmp_path.glob("owner/*/*.revoked")
    damaged.write_text(damaged.read_text().replace("eve", "bob"))
    keys.revoke(members.owner_key, "mallory")
    assert members.start("owner").revoked() == ["mallory"]
    assert damaged.name in caplog.text


def test_a_folder_that_cannot_be_written_is_a_warning(members, tmp_path, caplog):
    (tmp_path / "alice").write_text("a file, where a folder should be")
    owner, alice = members.swarm("owner", "alice")
    owner.revoke("mallory")
    until(lambda: "Set ZSWARM_STATE_DIR" in caplog.text)
    assert alice.revoked() == ["mallory"]


def test_the_keys_are_as_the_security_page_describes():
    def h(key, text):
        return hashlib.blake2b(text.encode(), key=key, digest_size=32).digest()

    def public(private):
        return Ed25519PrivateKey.from_private_bytes(private).public_key().public_bytes_raw()

    def check(signer, signature, kind, key=b""):
        statement = msgspec.msgpack.encode([f"zswarm {kind}", owner, "alice", key])
        Ed25519PublicKey.from_public_bytes(signer).verify(signature, statement)

    seed = bytes(range(32))
    owner, member = public(h(seed, "sign")), public(h(seed, "member alice"))
    invitation = Secret(invitation_text(OwnerKey(seed).invite("alice"))).invitation
    identity = Identity(invitation)
    certificate = identity.sign(Member(identity.peer_id)).certificate
    assert (invitation.root, invitation.owner, certificate.key) == (h(seed, "root"), owner, member)
    check(owner, certificate.by_owner, "invite", member)
    check(member, certificate.by_member, "peer", identity.key)
    check(owner, OwnerKey(seed).revoke("alice").signature, "revoke")
