"""One module for each group of HTTP and WebSocket routes."""
