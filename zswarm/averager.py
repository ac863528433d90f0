"""`Averager`: averages tensors with other peers, and lets late joiners download them."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, overload

from msgspec.structs import replace

from zswarm import arguments
from zswarm.errors import ConfigError, ZswarmError
from zswarm.protocol.step_events import StartStep
from zswarm.results import GroupRules, RoundResult
from zswarm.runtime.averaging.averager_registry import AveragerRegistry
from zswarm.runtime.averaging.step_driver import StepCall, StepDriver
from zswarm.runtime.averaging.tensor_lock import TensorLock
from zswarm.runtime.futures import wait_interruptibly
from zswarm.runtime.signal_safety import Closer
from zswarm.runtime.state_transfer.exchange import LoadedState, Progress, StateExchange
from zswarm.swarm import Swarm
from zswarm.tensors.compression import Compression
from zswarm.tensors.norms import total_norm
from zswarm.tensors.tensorset import TensorSet
from zswarm.tensors.workspace import Workspace
from zswarm.wire import limits
from zswarm.wire.base import is_peer_id
from zswarm.wire.member import AveragerInfo, Mode
from zswarm.wire.rounds import DeclaredNorm, GroupRequest
from zswarm.wire.values import encode_value

if TYPE_CHECKING:
    from concurrent.futures import Future

    from torch import Tensor


class Averager:
    """Averages tensors, in place, with the averagers of the same prefix on other peers.

    Each `step()` finds a group of peers and runs one round, after which all of them hold the same
    bytes. If a member fails, the others regroup within that call. Any thread may call the methods,
    but only one step runs at a time. While steps or downloads may be running, read and write the
    tensors inside `get_tensors()`.

    Args:
        swarm: The swarm to find the others in. It may hold several averagers.
        tensors: A sequence, or a mapping from names. An auxiliary peer may pass None.
        prefix: Names the averagers that belong together.
        target_group_size: A group closes at once at this size, and more peers form several.
        min_group_size: No smaller group is formed.
        matchmaking_time: For how many seconds a group of `min_group_size` waits for the other live
            averagers.
        compression: "none", "lz4", "fp16", "bf16", "int8", "int4", "int2", a `Codec`, or a function
            from a tensor's name and size to one of these.
        reduction: "mean", or the robust "trimmed_mean" or "centered_clip".
        bandwidth: In Mbit/s. Faster peers reduce larger shares. None measures it.
        auxiliary: Reduce for the others, without contributing or being changed.
        allow_state_sharing: Whether late joiners may download our state.
        error_feedback: Add what a lossy codec lost to the next round. For gradients.
        helper: For an auxiliary peer: join only groups with a contributor, wait for one without a
            deadline, and never take a contributor's place in a full group.
        max_norm_ratio: Leave out a contributor whose norm is over so many times the median of the
            others'. It still gets the result. Each peer measures its own, so pass it on all.

    Raises:
        ConfigError: An argument is wrong, or this swarm already has an averager of this prefix.
        ZswarmError: The swarm is closed.
    """

    def __init__(
        self,
        swarm: Swarm,
        tensors: Iterable[Tensor] | Mapping[str, Tensor] | None,
        *,
        prefix: str,
        target_group_size: int | None = None,
        min_group_size: int = 2,
        matchmaking_time: float = 5.0,
        compression: Compression = "none",
        reduction: str = "mean",
        bandwidth: float | None = None,
        auxiliary: bool = False,
        allow_state_sharing: bool = True,
        error_feedback: bool = False,
        helper: bool = False,
        max_norm_ratio: float | None = None,
    ) -> None:
        if not isinstance(swarm, Swarm):
            raise arguments.refuse("swarm", "a zswarm.Swarm", swarm)
        self.swarm = swarm
        self.prefix = arguments.name("prefix", prefix)
        _check_role(swarm, tensors, auxiliary, helper)
        arguments.flag("allow_state_sharing", allow_state_sharing)
        arguments.flag("error_feedback", error_feedback)
        self._max_norm_ratio = arguments.max_norm_ratio(max_norm_ratio)
        request = _group_request(target_group_size, min_group_size, matchmaking_time, bandwidth)
        checked = TensorSet([] if tensors is None else tensors, compression, reduction)
        self._tensors = None if tensors is None else checked
        self._workspace = None
        if tensors is not None:
            schema, feedback = checked.schema, error_feedback and not auxiliary
            self._workspace = Workspace(schema, checked, error_feedback=feedback)
            request = replace(
                request,
                schema=schema.digest,
                elements=schema.elements,
                wire_bytes=self._workspace.wire_bytes,
                dense_bytes=self._workspace.dense_bytes,
                in_place=self._workspace.in_place,
            )
        self._request = replace(request, auxiliary=auxiliary, helper=helper)

        swarm.engine.check_may_block("Averager()")
        self._registry = registry = swarm.engine.service(AveragerRegistry)
        self._tensor_lock = TensorLock(prefix, self._tensors)
        info = AveragerInfo(prefix, request.schema, auxiliary, helper)
        self._driver = StepDriver(
            swarm.engine, registry.round_log, info, self._tensor_lock, self._workspace
        )
        self._closer = Closer()
        registry.open(self._driver)
        source = None if auxiliary else self._tensor_lock
        self._state = StateExchange(swarm.engine, prefix, source, sharing=allow_state_sharing)
        self._detach = swarm.attach(self)
        try:
            # Until the peers that may host this prefix know of us, they could close a group without
            # waiting for us.
            self._driver.opened.wait()
            swarm.engine.check()
        except BaseException:
            self.close()
            raise
        if self._workspace is not None and not auxiliary and swarm.peers():
            swarm.engine.spawn(self._workspace.warm_up)

    @property
    def mode(self) -> Mode:
        """This peer's part in a round. See `Mode`."""
        if self._request.auxiliary:
            return Mode.AUX
        return Mode.CLIENT if self.swarm.client_mode else Mode.NODE

    @overload
    def step(
        self,
        *,
        weight: float = ...,
        gather: Any = ...,
        timeout: float | None = ...,
        wait: Literal[True] = ...,
        rules: GroupRules | None = ...,
    ) -> RoundResult: ...

    @overload
    def step(
        self,
        *,
        weight: float = ...,
        gather: Any = ...,
        timeout: float | None = ...,
        wait: Literal[False],
        rules: GroupRules | None = ...,
    ) -> Future[RoundResult]: ...

    def step(
        self,
        *,
        weight: float = 1.0,
        gather: Any = None,
        timeout: float | None = None,
        wait: bool = True,
        rules: GroupRules | None = None,
    ) -> RoundResult | Future[RoundResult]:
        """Find a group, and replace the tensors with the group's weighted mean.

        If it raises one of the errors below, the tensors are untouched.

        Args:
            weight: This peer's weight in the mean. At 0 it adopts the mean and adds nothing to it.
            gather: A value of up to 64 KiB that every member gets in `RoundResult.gathered`.
            timeout: Bounds the whole call, in seconds. None allows 60 s to find a group, and then
                any time while data moves.
            wait: False returns a future. Its cancel() works until this peer holds the result.
            rules: Narrows down whom to group with.

        Returns:
            The round's `RoundResult`, or with `wait=False` a future of it.

        Raises:
            NoGroupError: No group formed. The message says why, peer by peer. It is a
                `SchemaMismatchError` if this peer's model differs from the others'.
            RoundError: The round failed on this peer. See also its subclasses `RoundTimeout`,
                `NonFiniteError` and `OutcomeUnknownError`.
            ZswarmTimeout: Another thread stayed inside `get_tensors()` for all of `timeout`.
            ConfigError: An argument is wrong, or a tensor's shape or dtype has changed.
            ZswarmError: Another step is under way, this thread is inside `get_tensors()`, or the
                averager is closed.
        """
        started = time.monotonic()
        weight, timeout = arguments.amount("weight", weight), arguments.timeout("timeout", timeout)
        if arguments.flag("wait", wait):
            self.swarm.engine.check_may_block("step()")
        self._require_wait(wait)
        gathered = _encode_gather(gather)
        request = (
            self._request
            if rules is None
            else _with_rules(self._request, rules, self.swarm.peer_id)
        )
        given = rules or GroupRules()
        seek_for = arguments.timeout("rules.matchmaking_timeout", given.matchmaking_timeout)
        regroup = arguments.flag("rules.regroup", given.regroup)
        self.swarm.engine.check()
        pending = StepCall(started, background=not wait)
        try:
            # Inside the `try`: Ctrl-C may strike just after the tensors have become ours.
            self._tensor_lock.begin_round(pending, timeout)
            if self._workspace is not None:
                self._workspace.check()
                self._note_streams()
            if self._max_norm_ratio is not None and not request.auxiliary:
                request = replace(request, norm=self._declare(self._max_norm_ratio, weight, given))
                pending.measured_norm = given.norm is None
            if timeout is not None:
                timeout = max(0.0, timeout - (time.monotonic() - started))
            request = replace(request, weight=weight, gather=gathered, rounds=self._driver.rounds)
            lenient = rules is not None or request.helper
            call = StartStep(self.prefix, request, timeout, lenient, seek_for, regroup)
            if wait:
                return wait_interruptibly(self._driver.start(call, pending))
            return self._driver.start(call, pending)
        except BaseException:
            self._driver.abandon(pending)
            raise

    def _declare(self, max_ratio: float, weight: float, rules: GroupRules) -> DeclaredNorm:
        if rules.norm is not None:
            norm = arguments.amount("rules.norm", rules.norm)
        else:
            norm = (
                total_norm(self._tensors.tensors) if self._tensors is not None and weight else 0.0
            )
        usual = arguments.amount("rules.usual_norm", rules.usual_norm)
        usual_weight = arguments.amount("rules.usual_weight", rules.usual_weight)
        return DeclaredNorm(max_ratio, norm, usual, usual_weight)

    def waiting_for(self) -> str:
        """Say why the pending step has not ended, peer by peer. Empty if there is none."""
        return str(self.swarm.engine.query(lambda peer: peer.steps.explain(self.prefix)) or "")

    def free_buffers(self) -> None:
        """Free the memory that is kept for the next round. It has no effect during a step."""
        self._driver.free_buffers()

    @contextlib.contextmanager
    def get_tensors(self) -> Iterator[Any]:
        """Lock the tensors for a `with` block, in which they may be read and written.

        It waits for a pending step to end. Steps, loads and snapshots for joiners then wait for the
        block.

        Yields:
            The tensors themselves, in a list or dict as they were given.
        """
        with self._tensor_lock.editing():
            try:
                yield [] if self._tensors is None else self._tensors.given.copy()
            finally:
                self._note_streams()

    def _require_wait(self, wait: bool) -> None:
        if not wait and self._tensors is not None and self._tensors.single_threaded:
            raise ConfigError(
                "wait=False would use the tensors' device from a second thread, which MPS does not "
                "allow. Wait for the call, or average copies on the CPU."
            )

    def _note_streams(self) -> None:
        if self._tensors is not None:
            self._tensors.note_streams()

    @property
    def metadata(self) -> Any:
        """A value that joiners get with the tensors. Set it again after changing it in place."""
        return self._tensor_lock.metadata

    @metadata.setter
    def metadata(self, value: Any) -> None:
        self._tensor_lock.metadata = value

    @property
    def allow_state_sharing(self) -> bool:
        """Whether joiners may download our state. Setting it to False ends their downloads."""
        return self._state.sharing and not self._request.auxiliary

    @allow_state_sharing.setter
    def allow_state_sharing(self, allow: bool) -> None:
        self._state.sharing = allow

    @property
    def residual(self) -> list[Tensor] | None:
        """A copy of the error that error feedback has yet to send, or None if it keeps none.

        Save it with a checkpoint, and assign it to restore it.
        """
        with self._tensor_lock.writing:
            return None if self._workspace is None else self._workspace.residual()

    @residual.setter
    def residual(self, residual: list[Tensor] | None) -> None:
        with self._tensor_lock.editing():
            if self._workspace is not None:
                self._workspace.set_residual(residual)

    @overload
    def load_state_from_peers(
        self, *, timeout: float | None = ..., wait: Literal[True] = ..., progress: Progress = ...
    ) -> LoadedState: ...

    @overload
    def load_state_from_peers(
        self, *, timeout: float | None = ..., wait: Literal[False], progress: Progress = ...
    ) -> Future[LoadedState]: ...

    def load_state_from_peers(
        self, *, timeout: float | None = None, wait: bool = True, progress: Progress = None
    ) -> LoadedState | Future[LoadedState]:
        """Replace the tensors and metadata with the newest state that other peers hold.

        If it raises one of the errors below, the tensors are untouched.

        Args:
            timeout: In seconds, for the download and for any wait until a step or `get_tensors()`
                frees the tensors. None goes on while bytes arrive. A retry resumes a download that
                timed out.
            wait: False returns a future that can be cancelled.
            progress: A function of (done, total) in bytes, True for a bar, or False for none. None
                shows a bar on a terminal.

        Returns:
            A `LoadedState`, or with `wait=False` a future of it.

        Raises:
            NoDonorError: No peer could give its state. The message says why, peer by peer.
            SchemaMismatchError: The others have another model.
            ZswarmTimeout: `timeout` has passed.
            ConfigError: This peer is auxiliary, or is loading already.
            ZswarmError: This thread is inside `get_tensors()`, or the averager is closed.
        """
        if arguments.flag("wait", wait) and self._tensor_lock.editing_here:
            raise ZswarmError(
                "load_state_from_peers() was called inside get_tensors(): leave that block first"
            )
        self._require_wait(wait)
        self._note_streams()
        if self._workspace is not None:
            self._workspace.undo_warm_up()  # the download needs the room
        future = self._state.load(timeout=timeout, progress=progress)
        return wait_interruptibly(future) if wait else future

    def close(self) -> None:
        """End any step or download, withdraw from the prefix, and free the buffers.

        Once it returns, zswarm no longer writes to the tensors. It may be called again, and from a
        signal handler. Closing the swarm calls it too.

        Raises:
            ZswarmError: It was called from a callback of `Swarm.watch`, on the I/O thread.
        """
        if self.swarm.engine.reactor.forked:
            return
        self.swarm.engine.check_may_block("close()")
        self._closer.run(self._shut_down)
        # In a signal handler the shutdown may not have ended. The tensors must rest all the same.
        self._tensor_lock.seal()

    def _shut_down(self) -> None:
        with contextlib.ExitStack() as stack:  # last first, and each even if another raises
            stack.callback(self._detach)
            stack.callback(self._state.close)
            self._registry.close(self._driver)

    def __enter__(self) -> Averager:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Averager {self.prefix!r} {self.mode.name}>"


def _check_role(swarm: Swarm, tensors: object, auxiliary: bool, helper: bool) -> None:
    if arguments.flag("auxiliary", auxiliary) and swarm.client_mode:
        raise ConfigError(
            "auxiliary=True needs a swarm that others can reach, and this is a client"
        )
    if arguments.flag("helper", helper) and not auxiliary:
        raise ConfigError("helper=True needs auxiliary=True")
    if tensors is None and not auxiliary:
        raise ConfigError("tensors may be None only with auxiliary=True")


def _group_request(
    target: int | None, minimum: int, patience: float, bandwidth: float | None
) -> GroupRequest:
    """Check the constructor's settings for groups, and put them in the form that a host gets."""
    request = GroupRequest(
        minimum=arguments.whole("min_group_size", minimum, 1, limits.MAX_GROUP),
        patience=arguments.seconds("matchmaking_time", patience),
    )
    if target is not None:
        request = replace(
            request, target=arguments.whole("target_group_size", target, 1, limits.MAX_GROUP)
        )
        if request.target < request.minimum:
            raise ConfigError(
                f"target_group_size is {target}, below min_group_size of {minimum}: raise the "
                "one or lower the other"
            )
    if bandwidth is not None:
        megabits = arguments.amount("bandwidth", bandwidth, zero=False, highest=1e12)
        request = replace(request, bandwidth=megabits * 1e6 / 8, declared=True)
    return request


def _encode_gather(gather: Any) -> bytes:
    try:
        encoded = b"" if gather is None else encode_value(gather)
    except ConfigError as error:
        raise ConfigError(f"gather: {error}") from None
    if len(encoded) > limits.MAX_GATHER_BYTES:
        raise ConfigError(
            f"gather takes {len(encoded)} bytes, over the limit of {limits.MAX_GATHER_BYTES}: "
            "pass large values with swarm.send()"
        )
    return encoded


def _with_rules(request: GroupRequest, rules: GroupRules, me: str) -> GroupRequest:
    """Check one step's `rules`, and return the request with them applied."""
    if not isinstance(rules, GroupRules):
        raise arguments.refuse("rules", "a zswarm.GroupRules", rules)
    most, expect = limits.MAX_GROUP, rules.expect
    if expect is not None and (
        not isinstance(expect, Collection)
        or isinstance(expect, str)
        or len(expect) > most
        or not all(map(is_peer_id, expect))
    ):
        raise arguments.refuse("rules.expect", f"a collection of at most {most} peer ids", expect)
    request = replace(
        request,
        key=arguments.name("rules.key", rules.key, empty=True),
        expect=None if expect is None else tuple(sorted(set(expect))),
        min_contributors=arguments.whole("rules.min_contributors", rules.min_contributors, 0, most),
        exact=arguments.flag("rules.exact", rules.exact),
    )
    if rules.min_size is not None:
        request = replace(
            request, minimum=arguments.whole("rules.min_size", rules.min_size, 1, most)
        )
    if rules.matchmaking_time is not None:
        patience = arguments.seconds("rules.matchmaking_time", rules.matchmaking_time)
        request = replace(request, patience=patience)
    if request.exact:
        if not request.expect or me not in request.expect:
            raise ConfigError("rules.exact needs rules.expect, with this peer in it")
        size = len(request.expect)
        request = replace(request, target=0, minimum=size, min_contributors=size)
    return request
