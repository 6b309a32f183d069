"""Presets: `adopt` them from studies, and measure how `dependable`, good and quick they are."""
