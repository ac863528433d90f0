"""The only core code that touches torch: schema, codecs, buffers and snapshots."""
