"""Workers on Ray. `cluster` and `connection` import it, and the other modules, only once asked to."""
