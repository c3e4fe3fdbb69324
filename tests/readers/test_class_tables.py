import pytest

from csslib.config import validate
from csslib.errors import UserError
from csslib.readers.class_tables import build_class_table

NAMES = {0: "background", 1: "café table", 2: "dog"}
COLORS = {0x000000: 0, 0x800000: 1, 0x0080FF: 2}


@pytest.mark.parametrize(
    "text",
    [
        "background\ncafé table\ndog",
        "\ufeffbackground \r\n\r\n  cafe\u0301\u00a0table\r\ndog\r\n\r\n",
        "background\rcafé table\rdog\r",
        "__ignore__\n_background_\ncafé table\ndog\n",
        "# my classes\n__background__\ncafé table\ndog\n",
        "background, café table, dog\n",
        "sep=;\n0;background\n1;café table\n2;dog\n",
        "```txt\nbackground\ncafé table\ndog\n```\n",
        "name\nbackground\ncafé table\ndog\n",
        "background,,\ncafé table,,\ndog,,\n,,\n",
        "0 background\n1 café table\n2 dog\n",
        "2: dog\n0: background\n1: café table\n",
        "0. background\n1. café table\n2. dog\n",
        "background=0\ncafé table=1\ndog=2\n",
        "Pixel Value, Class\n0, background\n1, café table\n2, dog\n",
        'My classes;\n;\n"Class name";"ID";Notes\n"background";0;\n"café\ntable";1.0;a, b\ndog;2;\n',
        "id\tname\n0\tbackground\n1\tcafé table\n2\tdog\n",
    ],
)
def test_names(directory, text):
    table = build_class_table(directory.save("classes.txt", text))
    assert (table.names, table.colors) == (NAMES, {})


@pytest.mark.parametrize(
    "text",
    [
        "# label:color_rgb:parts:actions\nbackground:0,0,0::\ncafé table:128,0,0::\ndog:0,128,255:head,tail:\n",
        "0 0 0\tbackground\n128 0 0\t\tcafé table\n0 128 255 dog\n",
        "name,r,g,b\nbackground,0,0,0\ncafé table,128,0,0\ndog,0,128,255\n",
        "B;G;R;Name\n0;0;0;background\n0;0;128;café table\n255;128;0;dog\n",
        '0,background,"(0, 0, 0)"\n2,dog,"(0, 128, 255)"\n1,café table,"(128, 0, 0)"\n',
        "background,0.0,0.0,0.0\ncafé table,128.0,0.0,0.0\ndog,0.0,128.0,255.0\n",
        "name;r;g;b\nbackground;0,0;0,0;0,0\ncafé table;128,0;0,0;0,0\ndog;0,0;128,0;255,0\n",
        "background,0,0,0\ncafé table,1.28E+02,0,0\ndog,0,1.280e+02,2.55E+02\n",
        "#000000 background\n#800000 café table\n#0080ff dog\n",
    ],
)
def test_color_tables(directory, text):
    table = build_class_table(directory.save("labelmap.txt", text))
    assert (table.names, table.colors) == (NAMES, COLORS)


@pytest.mark.parametrize(
    "names", [["type 1", "type 2"], ["road", "2 wheeler"], ["<b>", "$x^$", "=1+1", "a_b%", "../x"], ["a", "b, c", "d"]]
)
def test_odd_names_stay_names(directory, names):
    assert build_class_table(directory.save("classes.txt", "\n".join(names))) == build_class_table(names)
    assert list(build_class_table(names).names.values()) == names


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "0 classes"),
        ("cat\n Cat \n", "'Cat'.*repeats"),
        ("1,cat\n1,dog\n", "'dog'.*repeats"),
        ("0,background\nx,cat\n2,dog\n", "cannot read 'x,cat'"),
        ("0 background\ncat\n2 dog\n", "cannot read 'cat'"),
        ("cat,1,2,3\ndog,1,2,3\n", "'dog' repeats the color"),
        ("#REF!,background\n1,cat\n2,dog\n", "cannot read '#REF!,background'"),
        ("id\n0\n1\n", "none of names"),
        ("cat,1,2,300\n", "not a color"),
        ("0,cat\n70000,dog\n", "0 to 65535"),
        ("café".encode("cp1252"), "save it as UTF-8"),
        ("cat".encode("utf-16"), "save it as UTF-8"),
        pytest.param("\n".join(f"c{i}" for i in range(1001)), "1,001 classes", id="too many"),
        pytest.param("x" * 200_000, "write every line", id="one long line"),
    ],
)
def test_errors_name_the_file_and_the_cause(directory, content, cause):
    with pytest.raises(UserError, match=f"classes.txt.*{cause}"):
        build_class_table(directory.save("classes.txt", content))


def test_other_formats_are_not_misread(directory):
    for name, text, cause in (
        ("a.xml", "<cat/>", "CSV, JSON or YAML"),
        ("a.json", '["cat", "do', "truncated"),
        ("a.json", '{"names": [["cat"]]}', "no list of classes"),
        ("a.yaml", "train: images\nval: more\n", "not a color"),
        ("a.yaml", "names: [cat", "not valid YAML"),
    ):
        with pytest.raises(UserError, match=f"{name}.*{cause}"):
            build_class_table(directory.save(name, text))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("data.yaml", "nc: 3\rnames: [background, cat, dog]"),
        ("dataset.yml", "\ufeffpath: .\r\nnames:\r\n  2: dog\r\n  0: background\r\n  1: 'cat'  # pets\r\n"),
        ("classes.json", '["background", "cat", "dog"]'),
        ("classes.json", '{"dog": 2.0, "cat": 1}'),
        ("id2label.json", '{"0": "background", "1": "cat", "2": "dog"}'),
        ("classes.json", '{"classes": [{"id": 2, "title": "dog"}, {"id": 1, "title": "cat"}]}'),
        ("obj_class_to_machine_color.json", '{"dog": [2, 2, 2], "cat": [1, 1, 1]}'),
        ("obj_class_to_machine_color.json", '{"dog": 2, "cat": 1}'),
        ("obj.names", "background\ncat\ndog"),
    ],
)
def test_class_files_of_tools_are_found(directory, name, text):
    directory.write_pairs().write_classes(text, name).assert_matches_reference()


def test_yaml_names_stay_text(directory):
    assert build_class_table(directory.save("a.yaml", "names: [no, on, 007]")).names == {0: "no", 1: "on", 2: "007"}


@pytest.mark.parametrize(
    ("typed", "names"),
    [
        ("255,crack", {255: "crack"}),
        ("crack,255", {255: "crack"}),
        ("1,meadow,2,old pond", {1: "meadow", 2: "old pond"}),
        ("1:meadow, 2:pond", {1: "meadow", 2: "pond"}),
        ("1=meadow,2=pond", {1: "meadow", 2: "pond"}),
        ("sky,0,0,255,road,9,9,9", {0: "sky", 1: "road"}),
        ("background,1,2", {0: "background", 1: "1", 2: "2"}),
        ("background,7", {0: "background", 1: "7"}),
        ("type 1,type 2", {0: "type 1", 1: "type 2"}),
        ("tree/bush,road", {0: "tree/bush", 1: "road"}),
    ],
)
def test_names_as_typed(typed, names):
    assert build_class_table(validate({"class_names": typed}).class_names).names == names


@pytest.mark.parametrize("name", ["classes.json", "data.yaml", "my names", "./absent"])
def test_a_path_is_a_file_and_never_a_name(directory, monkeypatch, name):
    monkeypatch.chdir(directory.save("my names", "cat\ndog").parent)
    given = validate({"class_names": name}).class_names
    if name == "my names":
        assert build_class_table(given).names == {0: "cat", 1: "dog"}
    else:
        with pytest.raises(UserError, match="No such file"):
            build_class_table(given)
