"""Bulk streams: payloads on TCP sockets of our own, in frames, over one connection or several.

ZeroMQ allocates each large message afresh, copies it to encrypt it, and bounds neither its parts
nor what it queues in bytes. So it only opens and greets a bulk connection, and then lets go of it
(`handover`). `stream` is the link, `connection` one socket of it, and `receiving` the parser.
`connection_count` decides when a lossy path needs more connections, and `joining` adds them.
"""
