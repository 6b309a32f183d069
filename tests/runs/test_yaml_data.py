import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from pg_plugins.runs.yaml_data import MAX_DEPTH, MAX_SIZE, dump_yaml, parse_yaml, read_yaml


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("3e-4", 0.0003),
        ("1E6", 1000000.0),
        ("-.5", -0.5),
        ("100_000", 100000),
        ("010", 10),
        ("1:30", "1:30"),
        ("2020-01-01", "2020-01-01"),
        ("'3e-4'", "3e-4"),
        ("None", None),
        ("False", False),
        ("dict(a=1)", "dict(a=1)"),
        ("[&a {x: 1, y: 2}, {<<: *a, y: 3}]", [{"x": 1, "y": 2}, {"x": 1, "y": 3}]),
    ],
)
def test_values_are_read_as_people_mean_them(text, expected):
    assert repr(parse_yaml(text, "text")) == repr(expected)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(tmp_path, encoding):
    (tmp_path / "a.yaml").write_bytes("# é\r\ngamma: 0.9\r\n".encode(encoding))
    assert read_yaml(tmp_path / "a.yaml") == {"gamma": 0.9}


LAUGHS = "a0: &a0 [x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 15)
)
REFUSED = {
    "line 3: the key 'b' is given twice": "a:\n  b: 1\n  b: 2",
    "!!python/object/apply:os.getcwd is not plain data": "!!python/object/apply:os.getcwd []",
    "line 2: .*expected": "a: [1\nb: 2",
    "line 1 has a no-break space": "a:\xa01\nb: 2",
    "line 2 has a tab": "a:\n\tb: 2",
    "a key must be a name": "[1]: 2",
    "UTF-8": b"a: \xe9\n",
    "larger than 64 KiB": "#" * (MAX_SIZE + 1),
    "aliases expand": LAUGHS,
    "nested more": "[" * (MAX_DEPTH + 2) + "]" * (MAX_DEPTH + 2),
    "20 levels": "- " * 5000,
    "levels deep": "&a [*a]",
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_documents_are_refused_by_name(message):
    with pytest.raises(ValueError, match=rf"^my\.yaml.*{message}"):
        parse_yaml(REFUSED[message], "my.yaml")


TEXT = st.text("019e.-_:x<~ \né", max_size=5) | st.sampled_from(["None", "no", "3e-4", "010"])
DATA = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=8,
)


# Hypothesis looks for what holds its own generator, and cannot see into objects that gc has frozen.
@pytest.mark.filterwarnings("ignore:It looks like `register_random`")
@settings(derandomize=True, deadline=None, database=None)
@given(DATA)
def test_what_is_written_is_read_back_by_us_and_by_pyyaml(data):
    text = dump_yaml(data)
    assert repr(parse_yaml(text, "text")) == repr(yaml.safe_load(text)) == repr(data)
