"""Collects steps from an env into Stable-Baselines3's buffer, and presents that as a rollout."""
