"""What a model does with `distributed=True`, apart from the update itself."""
