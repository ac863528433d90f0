"""The dashboard's Flask routes. All are read-only."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection

import flask
import msgspec
from msgspec.structs import replace
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from zswarm.dashboard.metrics import PrometheusCollector
from zswarm.dashboard.overview import Overview
from zswarm.errors import ZswarmError
from zswarm.wire.address import Address

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_HOST = re.compile(r"(?:\[([^\]]+)\]|([^:\[\]]+))(?::[0-9]*)?")


def make_app(
    overview: Callable[[], Overview], join_script: Callable[[], str], names: Collection[str]
) -> flask.Flask:
    """Build the application, which calls `overview` for each request of data.

    `names` are the host names that requests may use, beside localhost and IP addresses.
    """
    app = flask.Flask(__name__)

    @app.before_request
    def check_host() -> flask.Response | None:
        # Against DNS rebinding: any web site can point its own name at this machine, and its
        # scripts could then read what we answer.
        match = _HOST.fullmatch(flask.request.headers.get("Host", "localhost").lower())
        host = Address((match[1] or match[2]).rstrip(".") if match else "", 0)
        if host.ip is not None or host.is_loopback or host.host in names:
            return None
        return _plain("Unknown host name. Use an IP address, or pass --dashboard-host NAME.", 403)

    @app.after_request
    def harden(response: flask.Response) -> flask.Response:
        response.headers.update(_HEADERS)
        return response

    @app.errorhandler(ZswarmError)
    def stopped(error: ZswarmError) -> flask.Response:
        return _plain(str(error), 503)

    @app.get("/")
    def page() -> flask.Response:
        return app.send_static_file("index.html")

    @app.get("/status.json")
    def status() -> flask.Response:
        shown = overview()
        if (run_id := flask.request.args.get("run")) is not None:
            shown = _with_details_of(run_id, shown)
        return flask.Response(msgspec.json.encode(shown), mimetype="application/json")

    @app.get("/join.txt")
    def join() -> flask.Response:
        return _plain(join_script(), 200)

    @app.get("/metrics")
    def metrics() -> flask.Response:
        registry = CollectorRegistry()
        registry.register(PrometheusCollector(overview()))
        encode, content_type = choose_encoder(flask.request.headers.get("Accept", ""))
        return flask.Response(encode(registry), content_type=content_type)

    return app


def _with_details_of(run_id: str, overview: Overview) -> Overview:
    """Leave out the curves and contributions of all runs but this one, or else the first."""
    chosen = min(overview.runs, key=lambda run: run.id != run_id, default=None)
    runs = [
        run if run is chosen else replace(run, curve=[], curves={}, contributions=None)
        for run in overview.runs
    ]
    return replace(overview, runs=runs)


def _plain(text: str, status: int) -> flask.Response:
    return flask.Response(text + "\n", status, mimetype="text/plain")
