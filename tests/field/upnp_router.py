"""A home router of the lab that runs miniupnpd."""

import re
import socket
import subprocess

import miniupnpc

from tests.waiting import until

_HTTP_PORT = 5000
_CHAINS = """
table inet upnp {
    chain allowed {}
    chain inward {}
    chain outward {}
    chain prerouting { type nat hook prerouting priority -100; jump inward; }
}
"""
_CONFIG = f"""
ext_ifname=eth0
listening_ip=eth1
http_port={_HTTP_PORT}
enable_natpmp=no
secure_mode=yes
clean_ruleset_interval=1
upnp_table_name=upnp
upnp_nat_table_name=upnp
upnp_forward_chain=allowed
upnp_nat_chain=inward
upnp_nat_postrouting_chain=outward
uuid=00000000-0000-4000-8000-000000000001
"""


class UpnpRouter:
    """The daemon on the router of `network`, which comes from `Lab.nat`."""

    def __init__(self, network, folder):
        self.network, self.host = network, network.router
        self._files = folder / self.host.name
        self.host.run(["nft", "-f", "-"], input=_CHAINS, check=True)

    def start(self, rule="allow 1024-65535 10.0.0.0/8 1024-65535"):
        config, pid = (self._files.with_suffix(suffix) for suffix in (".conf", ".pid"))
        config.write_text(f"{_CONFIG}{rule}\n")
        with self._files.with_suffix(".log").open("a") as log:
            command = ["miniupnpd", "-d", "-f", str(config), "-P", str(pid)]
            self._daemon = self.host.popen(command, stdout=log, stderr=subprocess.STDOUT)
        until(self._listens, what="miniupnpd listens")
        return self

    def stop(self):
        """As in a power cut, the mappings are lost."""
        self._daemon.terminate()
        self._daemon.wait()
        self.host.run(["nft", "flush", "chain", "inet", "upnp", "inward"], check=True)
        self.host.run(["nft", "flush", "chain", "inet", "upnp", "allowed"], check=True)

    def forwards(self):
        """What the router's kernel does: outer port -> `host:port`."""
        rules = self.host.run(["nft", "list", "chain", "inet", "upnp", "inward"], check=True).stdout
        found = re.findall(r"dport (\d+) dnat (?:ip )?to (\S+)", rules)
        return {int(port): target for port, target in found}

    def forward_for_good(self, host, port):
        """Make a mapping as another program on `host` would."""
        with host.entered():
            client = miniupnpc.UPnP(minissdpdsocket="", discoverdelay=200)
            until(client.discover, what="the router answers")
            client.selectigd()
            client.addportmapping(port, "TCP", host.address, port, "a game", "")

    def _listens(self):
        assert self._daemon.poll() is None, self._files.with_suffix(".log").read_text()
        with self.host.entered(), socket.socket() as sock:
            return sock.connect_ex((self.network.gateway, _HTTP_PORT)) == 0
