"""What clients speak. A conversation knows only GA's events, and each dialect translates them."""
