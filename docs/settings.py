"""Generate settings.md from config.py. A test fails if settings.md is out of date."""

from pathlib import Path

from simgnn.config import Config

HEADER = """# Settings

Pass settings as `--set KEY=VALUE`, in a TOML file with `--config FILE.toml`, or in Python as
`settings={"KEY": value}`. A value is TOML, or an unquoted string. `--config gns` selects a
preset from `configs/`.

`train` and `inspect` take all of these. `import` and `rollout` take `data.*` and `parameters.*`.
[Scenes](scenes.md) and [pictures](pictures.md) have their own. Widths are multiples of 16.

| Key | Default | Description |
|---|---|---|
"""


def render_page() -> str:
    rows = [
        f"| `{key}` | {'' if value in (None, {}) else f'`{str(value).lower()}`'} | {text} |\n"
        for key, (value, text) in Config().describe_fields().items()
    ]
    return HEADER + "".join(rows)


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(render_page())
