"""Workers: placing stages on them, routing among them, and supervising them."""
