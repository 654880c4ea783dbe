"""The one owner of what sequences leave behind: KV pages, recurrent states and checkpoints."""
