"""Processing stages of a link. Each wraps a transport, so that any stage fits any transport."""
