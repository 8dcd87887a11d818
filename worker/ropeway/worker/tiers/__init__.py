"""The tiers keep blocks that have left the device: in host memory, and in a folder."""
