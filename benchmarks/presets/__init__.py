"""Presets: `adopt` them from studies, and measure their `scores`, time to `solve`, and `story`."""
