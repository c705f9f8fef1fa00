"""Bug reports small enough to send."""
