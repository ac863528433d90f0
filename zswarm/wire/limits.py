"""Bounds on every size, count and depth that another peer controls."""

KIB = 1024
MIB = 1024 * KIB

PROTOCOL_VERSION = 1

MAX_HEADER_BYTES = 2 * MIB  # one encoded message, without its payload
MAX_PAYLOAD_BYTES = 16 * MIB  # the bulk frame that may follow a message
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
MAX_CHUNK_ELEMENTS = 1024 * KIB
MAX_WINDOW_BYTES = 256 * MIB  # chunks that wait at one reducer
