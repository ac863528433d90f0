import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from zswarm.errors import ConfigError
from zswarm.wire.address import Address, parse_address, parse_addresses


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("lab-a:7000", "tcp://lab-a:7000"),
        ("  TCP://Lab-A.Example:7000/ \r\n", "tcp://lab-a.example:7000"),
        ("\ufeff'10.0.0.1:1'", "tcp://10.0.0.1:1"),
        ("lab-a : 65535", "tcp://lab-a:65535"),
        ("[::1]:7000", "tcp://[::1]:7000"),
        ("tcp://[2001:DB8:0::1]:7000", "tcp://[2001:db8::1]:7000"),
        ("[fe80::1%eth0]:7000", "tcp://[fe80::1%eth0]:7000"),
        ("[::ffff:10.0.0.1]:7000", "tcp://10.0.0.1:7000"),
        ("bücher.example:7000", "tcp://xn--bcher-kva.example:7000"),
    ],
)
def test_reads_an_address_as_people_type_it(typed, meant):
    assert str(parse_address(typed, argument="announce")) == meant
    assert [str(address) for address in parse_addresses(typed, argument="peers")] == [meant]


@pytest.mark.parametrize(
    ("typed", "host", "port"),
    [
        (None, "127.0.0.1", 0),
        (" ", "127.0.0.1", 0),
        (7000, "0.0.0.0", 7000),
        ("7000", "0.0.0.0", 7000),
        (":7000", "0.0.0.0", 7000),
        ("tcp://*:7000", "0.0.0.0", 7000),
        ("10.0.0.1", "10.0.0.1", 0),
        ("localhost:0", "localhost", 0),
        ("::", "::", 0),
        ("[::1]", "::1", 0),
    ],
)
def test_a_listener_may_leave_out_host_or_port(typed, host, port):
    assert parse_address(typed, argument="listen", listening=True) == Address(host, port)


@pytest.mark.parametrize(
    ("typed", "hint"),
    [
        ("lab-a", "no port"),
        ("lab-a:0", "1 to 65535"),
        ("lab-a:70000", "1 to 65535"),
        ("lab-a:http", "1 to 65535"),
        ("0.0.0.0:7000", "names no machine"),
        (":7000", "names no machine"),
        ("::1:7000", r"\[::1\]:port"),
        ("http://lab-a:7000", "not a tcp://"),
        ("10.0.1:7000", "no valid host"),
        ("010.0.0.1:7000", "no valid host"),
        ("a;b:7000", "no valid host"),
        ("/ip4/10.0.0.1/tcp/31337/p2p/Qm", "hivemind multiaddr.*tcp://10.0.0.1:31337"),
        (7000, "not int"),
        (None, "not NoneType"),
    ],
)
def test_a_bad_address_names_the_argument_and_the_fault(typed, hint):
    with pytest.raises(ConfigError, match=f"^announce.*{hint}"):
        parse_address(typed, argument="announce")


@pytest.mark.parametrize(
    "typed", ["a:1,b:2", " a:1 ,\r\n b:2\n", "a:1 b:2 A:1", ["a:1", "", Address("b", 2)]]
)
def test_reads_several_addresses_in_order_without_repeats(typed):
    assert parse_addresses(typed, argument="peers") == (Address("a", 1), Address("b", 2))


@pytest.mark.parametrize("typed", [None, "", " \n", (), [""], '""'])
def test_nothing_means_no_addresses(typed):
    assert parse_addresses(typed, argument="peers") == ()


def test_tells_loopback_and_wildcard_hosts():
    hosts = ["localhost", "127.8.0.1", "::1", "0.0.0.0", "::", "10.0.0.1", "lab-a"]
    assert [host for host in hosts if Address(host, 1).is_loopback] == hosts[:3]
    assert [host for host in hosts if Address(host, 1).is_wildcard] == hosts[3:5]


@given(st.text("abf019:.[]%*/ \n\0é²", max_size=16), st.booleans())
def test_any_text_is_refused_or_reads_back_the_same(text, listening):
    address = None
    with contextlib.suppress(ConfigError):
        address = parse_address(text, argument="x", listening=listening)
    if address is not None:
        assert parse_address(str(address), argument="x", listening=listening) == address
