"""Sends and receives large payloads through shared memory, between peers of one machine.

    sender                  reader
      SegmentOffer   ->                      on each new bulk link, and for each new segment
                     <-     SegmentAnswer    whether it could open the segment
      Stored         ->                      a message, and where its payload lies
                     <-     Released         nothing refers to that payload any more
      SegmentGone    ->                      the segment is retired

The sender copies a payload into its one segment, once however many peers get it. A slot is reused
only after each of them has released it. A link that ends while it holds slots may lead to a frozen
reader, so those slots stay as they are and the sender moves on to a new segment.

A payload that is made in a buffer from `reserve_shared` needs no copy, and its readers may keep it
until their round ends.
"""

from __future__ import annotations

import functools
import itertools
import os
import weakref
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from zswarm import system
from zswarm.net.connection_pool import ConnectionPool
from zswarm.net.context import TransportContext
from zswarm.net.idle_timer import IdleTimer
from zswarm.net.link import Link
from zswarm.net.shared_memory.segment import RetainedBytes, Segment, Slot, is_retained, map_sealed
from zswarm.segments import open_segment, shareable
from zswarm.wire import limits
from zswarm.wire.base import Malformed, Payload
from zswarm.wire.codec import decode
from zswarm.wire.greeting import Released, SegmentAnswer, SegmentGone, SegmentOffer, Stored
from zswarm.wire.link import Lane, Received
from zswarm.wire.scattered import Scattered

SHARE_FROM = 64 * limits.KIB
IDLE_SECONDS = 1.0
_ALIGNMENT = 16


def _reserved_slot(view: memoryview | Scattered) -> Slot | None:
    array = view.obj if isinstance(view, memoryview) else None
    return array.slot if isinstance(array, RetainedBytes) and array.nbytes == view.nbytes else None


@dataclass(slots=True)
class _RemoteReader:
    """What the sender knows of the other end of a bulk link, which may be on this machine."""

    same_machine: bool = False  # it has opened one of our segments
    mapped: Segment | None = None
    unanswered: deque[Segment] = field(default_factory=deque)
    held: dict[int, Slot] = field(default_factory=dict)


class SharedSender:
    """The sending side. `Transport` offers it each large payload before falling back on TCP."""

    def __init__(self, context: TransportContext, pool: ConnectionPool, enabled: bool) -> None:
        self._context = context
        self._readers: dict[Link, _RemoteReader] = {}
        self._segment: Segment | None = None
        self._retired: list[Segment] = []
        self._tickets = itertools.count()
        # The payload stored last, its slot and the moment: more readers of it need no new copy.
        self._latest: tuple[Payload, Slot, tuple[int, int]] | None = None
        self._idle = IdleTimer(context, IDLE_SECONDS, self._on_idle)
        if enabled and shareable():
            pool.on_adopted.append(self._on_adopted)
            pool.on_removed.append(self._on_removed)

    def send(self, link: Link, header: bytes, payload: Payload) -> bool:
        """Send the message with its payload in shared memory, or return False."""
        reader = self._readers.get(link)
        if (
            reader is None
            or not reader.same_machine
            or len(reader.held) >= limits.MAX_SEGMENT_SLOTS
        ):
            return False
        segment = self._offer(link, reader)
        view = payload if isinstance(payload, Scattered) else memoryview(payload)
        if segment is None or not link.open:
            return False
        counters, latest = self._context.counters, self._latest
        # A caller may change a payload only after hearing that its peer has it. So within one turn,
        # with nothing received in between, the same object still holds the same bytes.
        moment = self._context.reactor.turn, counters.messages_received
        reserved = _reserved_slot(view)
        if reserved is not None and reserved.segment is segment:
            slot = reserved
        elif latest is not None and latest[0] is payload and latest[2] == moment:
            slot = latest[1]
        elif (stored := segment.store(view)) is not None:
            slot, self._latest = stored, (payload, stored, moment)
        else:
            return False
        ticket = next(self._tickets)
        reader.held[ticket] = slot
        slot.readers += 1
        segment.users += 1
        counters.bytes_sent += view.nbytes
        counters.shared_bytes_sent += view.nbytes
        link.send_link_message(Stored(ticket, slot.start, view.nbytes, header))
        return True

    def reserve_shared(self, links: Iterable[Link | None], size: int) -> memoryview | None:
        """A buffer to fill and then send, if one of the links leads to this machine.

        Its slot is reused only once every view of it is dead and every reader has released it.
        """
        for link in links:
            if link is not None and (reader := self._readers.get(link)) and reader.same_machine:
                segment = self._offer(link, reader)
                array = (
                    segment.reserve_retained(size) if segment is not None and link.open else None
                )
                if array is None or (slot := array.slot) is None:
                    return None
                slot.readers += 1
                slot.segment.users += 1
                give_back = functools.partial(self._on_returned, slot)
                weakref.finalize(array, self._context.reactor.call, give_back).atexit = False
                return array.data
        return None

    def on_answer(self, link: Link, message: SegmentAnswer, payload: Payload) -> None:
        reader = self._readers.get(link)
        if reader is None:
            return
        if not reader.unanswered:
            raise Malformed("an answer to no offer")
        reader.unanswered.popleft().users -= 1
        reader.same_machine = message.opened
        if not message.opened:
            self._on_removed(link)
        self._close_unused()

    def on_released(self, link: Link, message: Released, payload: Payload) -> None:
        self._latest = None
        reader = self._readers.get(link)
        for ticket in message.tickets:
            if reader is None or (slot := reader.held.pop(ticket, None)) is None:
                raise Malformed("the release of a payload that it does not hold")
            self._on_returned(slot)

    def close(self) -> None:
        self._readers.clear()
        self._retire()
        while self._retired:
            self._retired.pop().close()

    def _on_returned(self, slot: Slot) -> None:
        slot.readers -= 1
        slot.segment.users -= 1
        if not slot.readers:
            slot.segment.free(slot)
        if self._retired:
            self._close_unused()

    def _offer(self, link: Link, reader: _RemoteReader) -> Segment | None:
        """Return the current segment, after offering it to this reader if it is new to it."""
        if self._segment is None:
            try:
                self._segment = Segment()
            except OSError:
                return None
        self._idle.touch()
        segment = self._segment
        if reader.mapped is not segment:
            reader.mapped = segment
            reader.unanswered.append(segment)
            segment.users += 1
            link.send_link_message(SegmentOffer(segment.handle, system.network_namespace()))
        return segment

    def _on_adopted(self, link: Link) -> None:
        if link.lane is Lane.BULK and link.open:
            self._readers[link] = reader = _RemoteReader()
            self._offer(link, reader)

    def _on_removed(self, link: Link) -> None:
        reader = self._readers.pop(link, None)
        if reader is None:
            return
        held = [slot.segment for slot in reader.held.values()]
        for segment in (*held, *reader.unanswered):
            segment.users -= 1
        if self._segment in held or not self._readers:
            self._retire()
        self._close_unused()

    def _on_idle(self) -> None:
        self._retire()
        self._close_unused()

    def _retire(self) -> None:
        """Store nothing more in the current segment. It is closed once it has no users."""
        segment, self._segment, self._latest = self._segment, None, None
        if segment is not None:
            segment.trim()
            self._retired.append(segment)
            for link, reader in list(self._readers.items()):
                if reader.mapped is segment:
                    reader.mapped = None
                    link.send_link_message(SegmentGone())

    def _close_unused(self) -> None:
        for segment in [segment for segment in self._retired if not segment.users]:
            self._retired.remove(segment)
            segment.close()


class SharedReader:
    """The receiving side. It hands out payloads as views of the sender's segment.

    A payload is released when its last view is garbage-collected. That can happen on any thread, so
    `_on_dropped` only queues it, and the I/O thread tells the sender.
    """

    def __init__(self, context: TransportContext, pool: ConnectionPool, enabled: bool) -> None:
        self._context, self._enabled = context, enabled
        self._mapped: dict[Link, NDArray[np.uint8]] = {}
        self._watches: dict[int, weakref.ref[NDArray[np.uint8]]] = {}
        self._dropped: deque[tuple[Link, int]] = deque()  # filled by any thread
        self._release_due = False
        pool.on_removed.append(self._unmap)

    def on_offer(self, link: Link, message: SegmentOffer, payload: Payload) -> None:
        self._unmap(link)
        # Peers in different network namespaces stand for different machines, and must use TCP.
        same_machine = self._enabled and message.network == system.network_namespace()
        if same_machine and (fd := open_segment(message.handle)) is not None:
            memory = map_sealed(fd)
            os.close(fd)
            if memory is not None:
                self._mapped[link] = np.frombuffer(memory, np.uint8)
        link.send_link_message(SegmentAnswer(link in self._mapped))

    def on_gone(self, link: Link, message: SegmentGone, payload: Payload) -> None:
        self._unmap(link)

    def on_stored(self, link: Link, stored: Stored, payload: Payload) -> Received | None:
        segment = self._mapped.get(link)
        if segment is None:
            link.fail("its shared memory could not be opened")
            return None
        if stored.offset % _ALIGNMENT or stored.offset + stored.size > len(segment):
            raise Malformed("a payload outside its segment")
        # Every view that anybody takes of the payload keeps this array alive.
        array = segment[stored.offset : stored.offset + stored.size]
        if is_retained(stored.offset):
            array = array.view(RetainedBytes)
        watch = weakref.ref(array, functools.partial(self._on_dropped, link, stored.ticket))
        self._watches[id(watch)] = watch
        counters = self._context.counters
        counters.bytes_received += stored.size
        counters.shared_bytes_received += stored.size
        return Received(link.peer, decode(stored.message), array.data)

    def close(self) -> None:
        self._mapped.clear()
        self._watches.clear()

    def _unmap(self, link: Link) -> None:
        self._mapped.pop(link, None)  # the mapping ends with the last payload in it

    def _on_dropped(self, link: Link, ticket: int, watch: object) -> None:
        self._watches.pop(id(watch), None)
        self._dropped.append((link, ticket))
        if not self._release_due:
            self._release_due = True
            self._context.reactor.call(self._on_due)

    def _on_due(self) -> None:
        self._release_due = False
        self.release()

    def release(self) -> None:
        """Send `Released` for the payloads that nothing refers to any more."""
        tickets: dict[Link, list[int]] = {}
        while self._dropped:
            link, ticket = self._dropped.popleft()
            tickets.setdefault(link, []).append(ticket)
        for link, numbers in tickets.items():
            link.send_link_message(Released(tuple(numbers)))
