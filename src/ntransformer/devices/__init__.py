"""What runs the ops. A device knows addresses, never tiers."""
