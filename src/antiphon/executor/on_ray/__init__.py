"""Workers on Ray. All but `connection` import it, so only `runtime.cluster` uses them, once asked to."""
