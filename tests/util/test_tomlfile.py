import pytest

from efalaunch.errors import UsageError
from efalaunch.util.tomlfile import read_toml

BAD = {
    "header": ("[" + "a." * 5000 + "a]", "32 deep"),
    "inline tables": ("a = " + "{a = " * 5000 + "1" + "}" * 5000, "32 deep"),
    "lists": ("a = " + "[" * 100 + "]" * 100, "32 deep"),
    "dotted key": ("a." * 20_000 + "a = 1", "32 deep"),
    "quoted dotted key": ("x = {b = 1, " + '"a\\"" . \'b\'.' * 5000 + "a = 1}", "32 deep"),
    "decimal": ("a = " + "9" * 5000, "too large"),
    "hexadecimal": ("version = 0x" + "f" * 5000, "too large"),
    "in a list": ("a = [[" + "9" * 400 + "]]", "too large"),
}


@pytest.mark.parametrize("name", BAD)
def test_input_past_a_limit_is_refused(tmp_path, name):
    text, reason = BAD[name]
    (tmp_path / "x.toml").write_text(text)
    with pytest.raises(UsageError, match=reason) as caught:
        read_toml(tmp_path / "x.toml", "config file", 1)
    assert len(str(caught.value)) < 400


def test_dots_in_values_and_comments_are_no_keys(tmp_path):
    dots = "a." * 100
    (tmp_path / "x.toml").write_text(f'# {dots}\nup.tag.team = "{dots}"\n')
    assert read_toml(tmp_path / "x.toml", "config file", 1) == {"up": {"tag": {"team": dots}}}
