import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from feddg_bench import InputError
from feddg_bench.data.class_words import class_words

CLASSES = ["1", "10", "alarm_clock", "n02123045"]
WORDS = ["one", "ten, or X", "alarm clock", "tabby cat"]


def read(content, name="names.txt", classes=CLASSES):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return class_words(classes, Path(name))


@pytest.mark.parametrize(
    "content",
    [
        "1,one\n10,ten, or X\nn02123045,tabby cat\n",
        'class,name,\r\n"n02123045","tabby cat",\r\n10,"ten, or X",\r\n1,one,\r\n,,\r\n'.encode("utf-8-sig"),
        "# ImageNet's way\n\nN02123045 tabby_cat\n10 ten, or X\n1\xa0 one\nn09999999 other\n",
        "1\tone\n10\tten, or X\nn02123045\ttabby cat\nAlarm Clock\talarm clock".encode("utf-16"),
        "1 = “one”\n10: ten, or X\nn02123045;tabby cat\n1;one\n",
    ],
)
def test_files_as_people_save_them_give_the_same_words(content):
    assert read(content) == WORDS


def test_a_json_object_is_read_too():
    assert read(json.dumps(dict(zip(CLASSES, WORDS, strict=True))), "names.json") == WORDS


def test_lines_that_name_no_class_are_reported(logged):
    assert read("cat,kitten\ndgo,puppy\n", classes=["cat", "dog"]) == ["kitten", "dog"]
    assert "1 line(s) name no class: dgo,puppy" in logged[0]


@pytest.mark.parametrize(
    ("content", "name", "cause"),
    [
        ("1,one\n10,ten\n", "a.txt", "no words: n02123045. Add lines"),
        ("one\nten\n", "a.txt", "No line of"),
        ("class,name,checked\n1,one,yes\n", "a.csv", "more columns"),
        ("1,one\0\n", "a.txt", "control character"),
        ("", "a.txt", "No line of"),
        ("1\n", "a.txt", "gives no words"),
        ("1,one\n1,uno\n", "a.txt", "both 'one' and 'uno'"),
        ('{"1": "one", "1": "uno"}', "a.json", "both 'one' and 'uno'"),
        ('["one"]', "a.json", "must map"),
        ('{"1": ', "a.json", "not JSON"),
    ],
)
def test_a_bad_file_is_refused(content, name, cause):
    with pytest.raises(InputError, match=cause):
        read(content, name)


@pytest.mark.parametrize("name", ["7", "007", "1-2", "n01440764"])
def test_a_class_without_words_is_refused(name):
    with pytest.raises(InputError, match=f"no words: {name}. Give --class-names"):
        class_words(["cat", name], None)


_WORDS = st.from_regex(r"[a-zé]{1,6}( [a-z]{1,6}){0,2}", fullmatch=True)


@given(st.dictionaries(st.integers(0, 120).map(str), _WORDS, min_size=1), st.sampled_from(",;\t =:"))
def test_each_class_gets_its_own_line(tmp_path_factory, words, separator):
    file = tmp_path_factory.getbasetemp() / "words.txt"
    file.write_text("\n".join(separator.join(pair) for pair in words.items()), encoding="utf-8")
    assert class_words(sorted(words), file) == [words[name] for name in sorted(words)]
