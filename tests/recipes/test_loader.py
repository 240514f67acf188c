import codecs
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from llmctl import InputError, KvCacheConfig, Recipe, load_recipe
from llmctl.recipes.document import read_document, to_yaml
from llmctl.recipes.loader import shipped_recipes
from llmctl.recipes.problems import dotted, keys_of
from llmctl.recipes.reference import with_reference

PLAIN = """\
model: owner/name  # é
dtype: float16
quantization:
  algo: fp8
build:
  tokens_per_block: 32
runtime:
  enable_chunked_prefill: false
  kv_cache_config:
    free_gpu_memory_fraction: 0.1
"""


@pytest.fixture
def write(tmp_path):
    def write(content, name="r.yaml"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def problems(*args, **kwargs):
    with pytest.raises(InputError) as caught:
        load_recipe(*args, **kwargs)
    return str(caught.value).splitlines()


@pytest.mark.parametrize("path", shipped_recipes(), ids=lambda path: path.name)
def test_a_shipped_recipe_loads_by_name_and_survives_being_shown(path, write):
    recipe = load_recipe(path.name)
    assert recipe == load_recipe(path.stem) == load_recipe(write(to_yaml(recipe.to_dict())))


@pytest.mark.parametrize("text", ["1e3", "010", "no", "NULL", "~", "a: b # c", "é\xa0\t😀", "x " * 99 + "x"])
def test_text_that_looks_like_something_else_survives_being_shown(text, write):
    values = {"z": text, "a": [None, 1e-9, {"b": True}]}
    document = read_document(write(to_yaml(values)))
    assert (list(document.value.items()), document.problems) == (list(values.items()), [])


def test_a_shipped_recipe_never_silently_stands_in_for_a_file(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    Path("fp8.yaml").symlink_to("mine.yaml")
    assert "No such file" in problems("fp8.yaml")[0]
    Path("mine.yaml").write_text("model: a/b")
    assert load_recipe("fp8").model != "a/b"
    assert "the file in this folder is ./fp8.yaml" in caplog.text


def test_an_overlong_number_is_refused_by_its_key():
    for number in ("9" * 5000, f"'{'9' * 5000}'"):
        for key in ("build.max_batch_size", "bench.isl", "bench.request_rate", "dtype"):
            (problem,) = problems("fp8", overrides=[f"{key}={number}"])
            assert problem.startswith(f"--set {key}: {key}")
    assert (
        "build.max_batch_size: is too large" in problems("fp8", values={"build.max_batch_size": 10**5000})[0]
    )


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + PLAIN.encode(),
        *(PLAIN.encode(encoding) for encoding in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        PLAIN.replace("\n", "\r\n\r\n").encode("utf-16"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace("\n", " \t\n\t\n"),
        "---\n" + PLAIN.replace("float16", "Float16").replace("fp8", "FP8").replace("false", "FALSE"),
        PLAIN.replace("0.1", "1e-1").replace("false", "no").replace("32", '"32"'),
        PLAIN + "bench:\n",
        PLAIN.replace("  algo: fp8", "  <<: {algo: none}\n  algo: fp8"),
    ],
    ids=range(12),
)
def test_ways_of_saving_a_recipe_read_alike(write, saved):
    assert load_recipe(write(saved)) == Recipe.from_dict(yaml.safe_load(PLAIN))


def test_all_problems_come_at_once_with_their_lines(write):
    path = write(
        "model: a/b\n"
        "dtype: fp64\n"
        "build:\n"
        "  max_batchsize: 8\n"
        "  max_num_tokens: 0\n"
        "  max_seq_len: true\n"
        "model: c/d\n"
        "quantization:\n"
        "\talgo: fp8\n"
        "isl: 4\n"
        "runtime: 3\n"
    )
    assert [line.removeprefix(f"{path}:") for line in problems(path)] == [
        "2: dtype is 'fp64', but should be 'auto', 'float32', 'bfloat16' or 'float16'",
        "4: unknown key 'max_batchsize'; did you mean 'max_batch_size'?",
        "5: build.max_num_tokens is 0, but should be greater than 0",
        "6: build.max_seq_len: can't be true, since it is not a switch",
        "7: duplicate key 'model', also on line 1; keep one",
        "9: indented with a tab, which YAML forbids; indent with spaces",
        "10: unknown key 'isl' here; 'isl' belongs under 'bench'",
        "11: runtime is a section, not 3; put its keys under it, indented",
    ]


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "'model' is required"),
        ("- model", ":1: expected lines of `key: value`"),
        ("model: a\nbuild\ndtype: auto", ":2: not valid YAML"),
        ("model: a\n---\nmodel: b", "single document"),
        ("```yaml\nmodel: a", ":1: not valid YAML"),
        ("model: a\nbuild:\n\xa0\xa0max_seq_len:\xa08", ":3: holds a no-break space"),
        ("model: *nowhere", "undefined alias"),
        ("model: !!python/name:os.getcwd x", "tags"),
        ("model: a\ndtype: \x07", ":2: holds a control character"),
        (b"model: a\n# caf\xe9", ":2: not UTF-8"),
        ("model: ./absent", "absent does not exist"),
        ("model: a\n" + "#" * 300_000, "larger than 256 KiB"),
        ("model: " + "[" * 100_000, "nested more than 16 deep"),
        ("model: &self [*self]", "nested more than 16 deep"),
        (BOMB, "more than 10000 values"),
        (
            "model: a\nbuild:\n  plugins:\n  - name: x\n    layer: 1",
            ":5: unknown key 'layer'; did you mean 'layers'?",
        ),
        ("model: a\nbuild:\n  targets: sm89", ":3: build.targets is 'sm89', but should be a list"),
        ("model: a\nruntime: {kv_cache_config: {free_gpu_memory_fraction: nan}}", "finite"),
        ("%YAML 1.9\n---\nmodel: a", "%YAML line"),
        ('model: "\\UFFFFFFFF"', "escape"),
        ("model: ~nouser/x", "~nouser/x does not exist"),
    ],
    ids=range(21),
)
def test_a_file_that_is_no_recipe_is_refused(write, content, message):
    path = write(content)
    (problem,) = problems(path)
    assert problem.startswith(str(path))
    assert message in problem


def test_later_layers_win_and_keep_their_neighbours(write):
    extra = write("kv_cache_config: {max_tokens: 99, dtype: fp8}\nmax_batch_size: 3", "extra.yaml")
    recipe = load_recipe(
        write(PLAIN),
        extra_options=extra,
        values={"runtime.kv_cache_config": KvCacheConfig(max_tokens=7), "dtype": "float32"},
        overrides=["dtype=auto", "runtime.cuda_graph_batch_sizes=[1, 2]", "quantization=none"],
    )
    assert recipe.runtime.kv_cache_config == KvCacheConfig(
        max_tokens=7, dtype="fp8", free_gpu_memory_fraction=0.1
    )
    assert (recipe.dtype, recipe.quantization) == ("auto", None)
    assert (recipe.runtime.max_batch_size, recipe.runtime.cuda_graph_batch_sizes) == (3, [1, 2])


def test_the_graph_keys_may_be_a_section_over_any_recipe(write):
    def runtime(text):
        return load_recipe(load_recipe("fp8"), extra_options=write(text)).runtime

    flat = runtime("cuda_graph_padding_enabled: false\ncuda_graph_batch_sizes: [1, 8]")
    assert (
        runtime("cuda_graph_config: {enable_padding: false, batch_sizes: [1, 8], max_batch_size: 0}") == flat
    )
    assert runtime("cuda_graph_config: {max_batch_size: 8}").graph_batch_sizes(99) == [1, 2, 4, 8]
    assert runtime("cuda_graph_config: null").graph_batch_sizes(99) == []
    for wrong in ("cuda_graph_config: {padding: true}", "use_cuda_graph: true\ncuda_graph_config: null"):
        with pytest.raises(InputError, match=r"r\.yaml.*cuda_graph_config"):
            runtime(wrong)


def test_a_problem_is_blamed_on_the_layer_that_brought_it(write):
    extra = write("\nuse_cuda_grahp: true", "extra.yaml")
    assert problems(write(PLAIN), extra_options=extra, overrides=["dtype", "build.max_seq_len=-1"]) == [
        "--set build.max_seq_len: build.max_seq_len is -1, but should be greater than 0",
        "--set dtype: expected dotted.key=value",
        f"{extra}:2: unknown key 'use_cuda_grahp'; did you mean 'use_cuda_graph'?",
    ]


def test_paths_are_relative_to_what_names_them(write, tmp_path, monkeypatch):
    path = write("model: m\nquantization: {calibration: {dataset: ~/d.txt}}", "sub/r.yaml")
    for folder in ("m", "sub/m"):
        (tmp_path / folder).mkdir()
    data = write("text", "d.txt")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    recipe = load_recipe("~/sub/r.yaml")
    assert (recipe.model, recipe.quantization.calibration.dataset) == (str(tmp_path / "sub/m"), str(data))
    assert load_recipe(path, overrides=["model=m"]).model == str(tmp_path / "m")


def test_a_section_is_closed_on_assignment_too():
    config = KvCacheConfig.from_dict({"dtype": "FP8"})
    assert config.to_dict()["dtype"] == "fp8"
    with pytest.raises(ValueError, match="max_token"):
        config.max_token = 3


KEYS = [dotted(key) for key in keys_of(Recipe)]
FRAGMENTS = [
    *(f"{key.split('.')[-1]}: " for key in KEYS),
    *"\n\n\n\t[]{},-?'\"|>#",
    "  ",
    "&a ",
    "*a",
    "<<: ",
]


@settings(max_examples=200)
@given(
    st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=12),
    st.sampled_from(KEYS),
    st.sampled_from(["", "1", "-1", "1e999", "true", "[1, x]", "{a: 1}", "[", "~"]) | st.text(max_size=5),
)
def test_any_input_gives_a_recipe_or_an_input_error(tmp_path_factory, fragments, key, value):
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    path.write_text("".join(fragments), encoding="utf-8")
    for source in (path, "fp8.yaml"):
        try:
            recipe = load_recipe(source, overrides=[f"{key}={value}"])
        except InputError:
            continue
        assert Recipe.from_dict(recipe.to_dict()) == recipe


def test_the_reference_in_the_docs_is_current():
    page = (Path(__file__).parents[2] / "docs/recipes.md").read_text(encoding="utf-8")
    assert page == with_reference(page), "the schema has changed: run `make docs`"
