import re

import pytest
from msgspec.structs import replace

from zswarm.net.identity import Identity, verify
from zswarm.wire.member import AveragerInfo, Certificate, Member

CHANGES = {
    "id": Identity().peer_id,
    "key": Identity().key,
    "name": "other",
    "address": "tcp://other:1",
    "incarnation": 9,
    "role": "node",
    "alternates": ("tcp://other:1",),
    "relays": ("abc",),
    "offers": (AveragerInfo("run", "", helper=True),),
    "signature": b"short",
    "moves": 1,
    "hole_punching": True,
    "certificate": Certificate("alice", bytes(32), bytes(64), bytes(64)),
}


def test_each_identity_has_its_own_short_id():
    ids = {Identity().peer_id for _ in range(20)}
    assert len(ids) == 20
    assert all(re.fullmatch("[a-z2-7]{24}", peer) for peer in ids)


@pytest.mark.parametrize("field", Member.__struct_fields__)
def test_the_signature_covers_every_field_of_a_card(field):
    card = Identity().sign(Member("x", name="lab", offers=(AveragerInfo("run", ""),)))
    assert verify(card)
    assert not verify(replace(card, **{field: CHANGES[field]}))
