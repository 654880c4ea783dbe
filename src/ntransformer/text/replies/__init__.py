"""A reply, sorted as it arrives into reasoning, content and tool calls."""
