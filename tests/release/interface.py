"""Describes zswarm's public interface as plain data, by importing it and by using it.

Each method of `Interface` gives one section, as {name: description}. No description holds the
path of a module that users do not import.
"""

import contextlib
import dataclasses
import enum
import importlib
import inspect
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request

import click
import torch
from prometheus_client.parser import text_string_to_metric_families

import zswarm
import zswarm.testing
from zswarm.dashboard import serve

SECTIONS = (
    "python",
    "lightning",
    "transformers",
    "attributes",
    "commands",
    "exit_codes",
    "routes",
    "metrics",
    "json_fields",
    "stats",
    "loggers",
)
_PATIENCE = 60.0
_ZSWARM = [sys.executable, "-m", "zswarm"]


def describe(name, thing):
    """The entries for a function, or for a class and the members that zswarm gives it."""
    if not inspect.isclass(thing):
        return {name: {"parameters": parameters(thing)} if callable(thing) else {}}
    bases = [base for base in thing.__mro__[1:-1] if _is_public(base)]
    entries = {name: {"bases": [base.__name__ for base in bases]}}
    if issubclass(thing, enum.Enum):
        return entries | {f"{name}.{member.name}": {"value": member.value} for member in thing}
    if dataclasses.is_dataclass(thing):
        entries[name]["fields"] = [field.name for field in dataclasses.fields(thing)]
    for owner in filter(_is_ours, reversed(thing.__mro__)):
        for key, member in vars(owner).items():
            if key.startswith("_") and key not in ("__init__", "__enter__", "__exit__"):
                continue
            if isinstance(member, property):
                entries[f"{name}.{key}"] = {"settable": True} if member.fset else {}
            elif key in ("__enter__", "__exit__"):
                entries[f"{name}.{key}"] = {}
            elif key not in entries[name].get("fields", ()):
                entries |= describe(f"{name}.{key}", getattr(thing, key))
    return entries


def parameters(function):
    """Each as [name, kind], and then its default if it has one."""
    return [
        [p.name, p.kind.name.lower(), *([] if p.default is p.empty else [_literal(p.default)])]
        for p in inspect.signature(function).parameters.values()
        if p.name != "self"
    ]


def _literal(value):
    return str(value.name) if isinstance(value, enum.Enum) else repr(value)


def _is_ours(kind):
    return kind.__module__.partition(".")[0] == "zswarm"


def _is_public(kind):
    return not _is_ours(kind) or getattr(zswarm, kind.__name__, None) is kind


def _describe_module(name, members=None):
    module, entries = importlib.import_module(name), {}
    for member in members or module.__all__:
        entries |= describe(f"{name}.{member}", getattr(module, member))
    return entries


def _describe_command(name, command):
    entries, context = {name: {}}, click.Context(command, **command.context_settings)
    for parameter in command.get_params(context):
        about = parameter.to_info_dict()
        entry = {key: about[key] for key in ("envvar", "multiple", "is_flag") if about.get(key)}
        entry["required"] = about["required"]
        if about["default"] is not False and isinstance(about["default"], str | int | float):
            entry["default"] = about["default"]
        if "choices" in about["type"]:
            entry["choices"] = list(about["type"]["choices"])
        entries |= {f"{name} {flag}": entry for flag in about["opts"]}
    for key in command.list_commands(context) if isinstance(command, click.Group) else ():
        entries |= _describe_command(f"{name} {key}", command.get_command(context, key))
    return entries


def _describe_json(name, value):
    """The path of each field. Its type is left out where the value is null."""
    kinds = {dict: "object", list: "array", str: "string", bool: "boolean"}
    entries = {name: {} if value is None else {"type": kinds.get(type(value), "number")}}
    children = []
    if isinstance(value, dict):
        children = [(f"{name}.{key}", child) for key, child in value.items()]
    elif isinstance(value, list):
        children = [(f"{name}[]", child) for child in value]
    for path, child in children:
        for key, entry in _describe_json(path, child).items():
            entries[key] = entries.get(key) or entry
    return entries


def _run(*arguments):
    return subprocess.run([*_ZSWARM, *arguments], capture_output=True, text=True, timeout=_PATIENCE)


def _start(stack, *arguments):
    process = subprocess.Popen(
        [*_ZSWARM, *arguments], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    )
    stack.enter_context(process)
    stack.callback(process.kill)
    return process


class Interface:
    """Runs in a process of its own, so that no logger or variable comes from another test.

    It keeps a small swarm in which all that can be reported has happened: rounds, a failed step,
    a run with a loss, and a run that has diverged.
    """

    def __init__(self):
        for name in [name for name in os.environ if name.startswith("ZSWARM_")]:
            del os.environ[name]
        # A background job ignores SIGINT, and the commands that it starts would inherit that.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        self._stack = stack = contextlib.ExitStack()
        self._swarms = stack.enter_context(zswarm.testing.local_swarm(2, shared_memory=False))
        self._peers = f"--peers={self._swarms[0].address}"
        self._url = stack.enter_context(serve(self._swarms[0]))
        self._averagers = [
            zswarm.Averager(swarm, [torch.zeros(2_000_000)], prefix="weights")
            for swarm in self._swarms
        ]
        for _ in range(3):
            for step in [averager.step(wait=False) for averager in self._averagers]:
                step.result()
        with contextlib.suppress(zswarm.NoGroupError):
            self._averagers[0].step(timeout=0.05)
        self._optimizers = [
            self._train(self._swarms[0], zswarm.Optimizer, 1.0, target_batch_size=1),
            self._train(self._swarms[1], zswarm.DiLoCo, float("nan"), sync_every=1),
        ]
        deadline = time.monotonic() + _PATIENCE
        while not self._shows_everything():
            assert time.monotonic() < deadline, self._get("status.json")
            time.sleep(0.1)

    def _train(self, swarm, kind, loss, **options):
        weight = torch.nn.Parameter(torch.zeros(1))
        opt = kind(swarm, torch.optim.SGD([weight], lr=1), run_id=kind.__name__, **options)
        for _ in range(5):
            weight.grad = torch.ones(1)
            opt.step(batch_size=1)
            opt.report(loss=loss)
        return opt

    def _get(self, route):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(self._url + route, timeout=_PATIENCE) as response:
            return response.headers.get_content_type(), response.read().decode()

    def _shows_everything(self):
        status = json.loads(self._get("status.json")[1])
        return (
            all(status[part] for part in ("peers", "runs", "rounds", "findings", "events"))
            and any(run["curve"] for run in status["runs"])
            and any(finding["kind"] == "diverged" for finding in status["findings"])
        )

    def python(self):
        modules = ("zswarm", "zswarm.testing", "zswarm.dashboard")
        return {key: entry for name in modules for key, entry in _describe_module(name).items()}

    def lightning(self):
        return _describe_module("zswarm.integrations.lightning", ["SwarmCallback"])

    def transformers(self):
        return _describe_module("zswarm.integrations.transformers", ["SwarmCallback"])

    def attributes(self):
        """Those that only an instance has. A swarm's engine is not for users."""
        swarm, world = self._swarms[0], zswarm.testing.World(0)
        things = [swarm, self._averagers[0], *self._optimizers, world]
        names = [
            f"{type(thing).__name__}.{key}"
            for thing in things
            for key in vars(thing)
            if not key.startswith("_") and key != "engine"
        ]
        offer = swarm.peers()[0].offers[0]
        documented = ("prefix", "schema", "auxiliary", "helper")
        names += [f"PeerInfo.offers[].{key}" for key in documented if hasattr(offer, key)]
        return {name: {} for name in names}

    def commands(self):
        program = importlib.import_module("zswarm.cli").main  # what installed scripts import
        simulator = importlib.import_module("zswarm.testing.__main__").main
        entries = _describe_command("zswarm", program)
        return entries | _describe_command("python -m zswarm.testing", simulator)

    def exit_codes(self):
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            key = f"--secret-file={folder}/swarm.key"
            silent = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            silent.settimeout(_PATIENCE)
            port = f"127.0.0.1:{silent.getsockname()[1]}"
            joining = _start(stack, "status", f"--peers={port}", f"--join-timeout={_PATIENCE}")
            stack.enter_context(silent.accept()[0])
            joining.send_signal(signal.SIGINT)
            node = _start(stack, "node")
            node.stdout.readline()
            node.terminate()
            runs = {
                "done": ["keygen", f"{folder}/swarm.key"],
                "status sees a problem": ["status", self._peers],
                "doctor finds a problem": ["doctor", self._peers],
                "a bad flag": ["status", "--no-such-flag"],
                "a bad value": ["status", "--peers=127.0.0.1:port"],
                "it cannot listen": ["node", f"--listen={port}"],
                "no peer answers": ["status", f"--peers={port}", "--join-timeout=0.2"],
                "only one side has a secret": ["status", self._peers, key],
            }
            codes = {name: _run(*arguments).returncode for name, arguments in runs.items()}
            codes["interrupted"] = joining.wait(_PATIENCE)
            codes["a node gets SIGTERM"] = node.wait(_PATIENCE)
        return {name: {"value": code} for name, code in codes.items()}

    def routes(self):
        routes = ("", "status.json", "metrics")
        return {f"/{route}": {"value": self._get(route)[0]} for route in routes}

    def metrics(self):
        return {
            sample.name: {"value": family.type, "labels": sorted(sample.labels)}
            for family in text_string_to_metric_families(self._get("metrics")[1])
            for sample in family.samples
        }

    def json_fields(self):
        texts = {
            "/status.json": self._get("status.json")[1],
            "status": _run("status", self._peers, "--json").stdout,
            "doctor": _run("doctor", self._peers, "--json").stdout,
        }
        with contextlib.ExitStack() as stack:
            flags = ["--machines=2", "--megabytes=0.1", "--rounds=1", "--link-seconds=0.05"]
            both = [_start(stack, "bench", self._peers, "--json", *flags) for _ in range(2)]
            texts["bench"] = both[0].communicate(timeout=_PATIENCE)[0]
        entries = {}
        for name, text in texts.items():
            entries |= _describe_json(name, json.loads(text))
        # A peer's counters are those of the section "stats".
        return {path: entry for path, entry in entries.items() if ".stats." not in path}

    def stats(self):
        return {key: {} for swarm in self._swarms for key in swarm.stats()}

    def loggers(self):
        return {
            name: {}
            for name, logger in logging.root.manager.loggerDict.items()
            if name.partition(".")[0] == "zswarm" and isinstance(logger, logging.Logger)
        }

    def close(self):
        self._stack.close()
