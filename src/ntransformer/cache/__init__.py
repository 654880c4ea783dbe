"""The one owner of sequences' state: KV pages, recurrent states and checkpoints."""
