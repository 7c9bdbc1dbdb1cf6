"""What the server keeps between requests, apart for each API key."""
