"""Wire formats to and from typed requests and events. Knows no model."""
