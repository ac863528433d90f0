"""Bounds on every size, count and depth that another peer controls."""

KIB = 1024
MIB = 1024 * KIB

PROTOCOL_VERSION = 2

MAX_HEADER_BYTES = 2 * MIB  # one encoded message, without its payload
MAX_PAYLOAD_BYTES = 16 * MIB  # the bulk frame that may follow a message
MAX_MEMBER_NAME = 40  # characters in an invited name
MAX_NAME = 200  # characters in a name, prefix, topic or key
MAX_TEXT = 2000  # characters in a reason

MAX_MEMBERS = 16384  # peers that one peer remembers, the dead included
MAX_OFFERS = 128  # averagers on one peer
MAX_GOSSIP_ITEMS = 256  # members, deaths or records in one message

MAX_RECORD_BYTES = 64 * KIB
MAX_RECORDS = 65536
MAX_RECORDS_BYTES = 64 * MIB  # all records together
MAX_RECORD_TTL = 30 * 86400.0

MAX_VALUE_BYTES = 1024 * MIB  # one value of send() or request()
MAX_VALUE_DEPTH = 64
MAX_INBOX_BYTES = 2 * MAX_VALUE_BYTES  # values from all peers that no handler has finished
MAX_INBOX_VALUES = 4096  # the same, as a count for each sender

MAX_GROUP = 256
MAX_GATHER_BYTES = 64 * KIB
MAX_GROUP_GATHER_BYTES = 8 * MIB  # a group closes before its gathered values pass this
MAX_CHUNK_ELEMENTS = 2048 * KIB
MAX_WINDOW_BYTES = 256 * MIB  # chunks that wait at one reducer

MAX_STREAM_CONNECTIONS = 32  # TCP connections of one bulk stream
MAX_STREAM_HEADER_BYTES = 64 * KIB  # the header of a message on a stream
MAX_SEALED_FRAME_BYTES = 512 * KIB  # the body of one encrypted frame
MAX_REASSEMBLY_BYTES = 48 * MIB  # one stream's messages that wait for an earlier one

MAX_WIRE_PAYLOAD_BYTES = MAX_PAYLOAD_BYTES + 16  # a payload inside a relay's envelope
MAX_LINK_MESSAGE_BYTES = MAX_HEADER_BYTES + KIB  # a message inside a relay's envelope
MAX_GREETING_BYTES = 256 * KIB  # one link message before the sender is known
MAX_CONNECTIONS = 16384  # accepted by one listener, with those of its streams
MAX_UNGREETED = 1024  # of those, the ones that have not finished their greeting
MAX_GREETING_SECONDS = 10.0  # and how long each may take
MAX_GREETINGS_PER_SECOND = 1000
MAX_DIAL_BACKS_PER_SECOND = 50
MAX_DIAL_ADDRESSES = 10  # tried for one dial or dial-back
MAX_PUNCHING_CLIENTS = 32  # with more clients on one prefix, they open no direct links
MAX_DIRECT_LINKS = 64  # clients with which one client has or tries a direct link
MAX_LOOKUPS = 32  # host names being resolved at once
MAX_UNSENT_MESSAGES = 32768  # for one connection, or one dial in progress
MAX_UNREAD_MESSAGES = 256  # from one connection; then TCP holds the sender back
MAX_WAITING_BYTES = 256 * MIB  # for one dial in progress
MAX_RELAY_BYTES = 64 * MIB  # that a relay holds for one peer and lane
MAX_RELAY_TOTAL_BYTES = 512 * MIB  # and for all together
MAX_SEGMENT_BYTES = 96 * MIB  # shared memory for the payloads that one peer sends
MAX_SEGMENT_SLOTS = 512  # payloads in it that one receiver holds
