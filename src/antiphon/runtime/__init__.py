"""Workers, streams and the lifetime of a request."""
