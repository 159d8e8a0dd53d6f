"""The TOML presets that `--config NAME` selects."""
