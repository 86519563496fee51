"""The figures of inference: from calls of generate(), or from a server's metrics."""
