"""The statistics, figures and page that the tuning report and `compare` share."""
