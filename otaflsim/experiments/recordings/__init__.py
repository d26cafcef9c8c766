"""One round as SigMF recordings, and the estimate that a recording of it gives."""
