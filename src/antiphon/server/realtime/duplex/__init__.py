"""Full duplex: the model hears every second, and decides for itself when to speak."""
