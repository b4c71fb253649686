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
        'name,id\none,1\n"ten, or X",10\ntabby cat,n02123045\n',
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
        ("class,name,checked\n1,one,yes\n", "a.csv", "none of the columns"),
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


@pytest.mark.parametrize(
    "content",
    [
        "1 1 barn_owl\n2 2 otter\n",
        "1 owl 1\n2 otter 2\n",
        "1 n01621127 owl\n2 n02444819 otter\n",
        "1 barn_owl bird\n2 otter mammal\n",
        "1   barn owl   bird\n2   otter      mammal\n",
        "1,owl,bird\n2,otter,mammal\n",
        "1, owl, bird\n2, otter, mammal\n",
        "1,owl\n2,otter,check this\n",
        '"1","owl","bird"\n"2","otter","mammal"\n',
        '1,"owl, barn",bird\n2,"otter, river",mammal\n',
        "1\towl\tbird\n2\totter\tmammal\n",
        "1;owl;bird\n2;otter;mammal\n",
        "1 | owl\n2 | otter\n",
        "1,owl  # or a hawk\n2,otter\n",
        ",class,name\n0,1,owl\n1,2,otter\n2,3,fox\n",
    ],
)
def test_a_further_field_never_joins_the_words(content):
    with pytest.raises(
        InputError, match="names.txt: the line .* has more fields than the class and its words"
    ):
        read(content, classes=["1", "2"])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("1,20 km/h\n2,30 km/h\n", ["20 km/h", "30 km/h"]),
        ('1 "grade 1"\n2 "grade 2"\n', ["grade 1", "grade 2"]),
        ("1 35 mm camera\n2 tench, Tinca tinca\n", ["35 mm camera", "tench, Tinca tinca"]),
        ("1, \"1,000 bees\"\n2, 'potter's wheel',\n", ["1,000 bees", "potter's wheel"]),
        ("1,1\n2,0\n", ["1", "0"]),
    ],
)
def test_numbers_and_commas_may_be_part_of_the_words(content, words):
    assert read(content, classes=["1", "2"]) == words


def test_a_file_that_numbers_the_classes_gives_no_words():
    with pytest.raises(InputError, match="'cat,0' give a number or an id, not words"):
        read("cat,0\ndog,1\n", classes=["cat", "dog"])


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
