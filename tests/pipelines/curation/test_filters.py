"""--where, --template and --fraction."""

import contextlib
import datetime
import decimal
import itertools
import random
import sqlite3

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from cleaning import write_records
from corpora import jsonl, make_texts, read_texts, run_cli, write
from shardmill.pipelines import build_shards
from shardmill.pipelines.curation.filters import PartitionBy, Template, Where
from shardmill.schemas import ConfigError, DataConfig, SourceError
from shardmill.schemas.fields import fields_in
from shardmill.schemas.records import FolderValue, RecordStatus, Skip

RECORD = {
    "text": "Some text",
    "score": 3,
    "none": None,
    "nan": float("nan"),
    "Review Text": "fine",
    "tags": ["a", "b"],
    "meta": {"language": "en", "items": 2, "title": "T"},
    "json": '{"a": 1}',
    "blank": None,
}


def apply(step, record=RECORD):
    return step(fields_in(record, step.columns))


@pytest.mark.parametrize(
    ("expression", "is_kept"),
    [
        ('score >= 3 and meta.language == "en"', True),
        ("1 < score < 3", False),
        ("meta.items == 2 and meta['title'] == 'T'", True),
        ("record['Review Text'].startswith('fi')", True),
        ("'b' in tags and text | length > 3 and score not in [1, 2]", True),
        ("(json | from_json).a == 1", True),
        ("blank != 1", False),
        ("not blank", False),
        ("nan != 1", False),
        ("absent != 1", False),
        ("meta.absent != 1", False),
        ("blank is none and absent is none and blank == none", True),
        ("absent is not defined", True),
        ("blank | default(4) > 3", True),
        ("blank is none or blank > 3", True),
        ("blank > 3 or score > 1", True),
        ("absent.upper()[:2] | length + 1 > 3 or score > 1", True),
        ("not (blank > 3 and score > 5)", True),
        ("not (blank > 3 or score > 5)", False),
        ("(blank or 'en') == 'en'", True),
        ("text.startswith(blank) or blank ~ 'x' == 'x' or blank | map('upper') | list == []", False),
        ("tags[5] != 'x'", False),
        ("tags | select('eq', 'c')", False),
        ("[score, blank] | max > 1 or ' '.join([text, blank]) or [score, blank] | sum > 1", False),
        ("blank is not true", True),
        ("score in [blank, 3]", True),
        ("score not in [blank, 4]", False),
    ],
)
def test_an_expression_keeps_or_drops_and_null_drops_unless_it_is_asked_for(expression, is_kept):
    result = apply(Where(expression))
    assert isinstance(result, dict) if is_kept else result.status == RecordStatus.WHERE


@pytest.mark.parametrize(
    ("template", "text"),
    [
        (r"{{ meta.title }}\n\n{{ text }}\n", "T\n\nSome text\n"),
        (r"a\\n{{ tags | join('\n') }}", "a\\na\nb"),
        ("{% for tag in tags %}{{ loop.index }}{{ tag }}{% endfor %}", "1a2b"),
        ("{% if blank %}{{ blank }}: {% endif %}{{ text }}", "Some text"),
        ("{{ absent or text }}", "Some text"),
        ("{{ text | default(absent) }}{{ blank if blank }}", "Some text"),
        ("{{ [text, 'é<'] | reverse | tojson }}", '["é<", "Some text"]'),
        ("{{ [meta, meta] | join('-', attribute='language') }}", "en-en"),
        ("{% if not blank %}{{ text }}{% endif %}", "Some text"),
        ("{{ 'high' if blank > 3 else 'other' }} {{ 'low' if not blank > 3 else 'other' }}", "other other"),
        ("{% set text = text | upper %}{{ text }}", "SOME TEXT"),
    ],
)
def test_a_template_gives_the_text(template, text):
    assert apply(Template(template)) == {"text": text}


@pytest.mark.parametrize("flag", ["false", "0"])
@pytest.mark.parametrize("condition", ["nsfw", "not nsfw", "nsfw | default(false)", "text and nsfw"])
def test_text_that_spells_false_is_refused_in_any_condition(condition, flag):
    record, template = {"text": "a", "nsfw": flag}, f"{{{{ 'x' if {condition} else 'y' }}}}"
    results = [apply(step, record) for step in (Where(condition), Template(template))]
    for result in [*results, PartitionBy(template, 1).name_of(record, 1)]:
        assert result.is_error
        assert "would count as true" in result.cause


def test_a_null_chooses_no_partition_unless_the_template_asks_whether_there_is_a_value():
    def name(template, value):
        return PartitionBy(template, 1).name_of({"a": value}, 1)

    for condition in ("a", "not a", "a.startswith('x')"):
        assert name(f"{{{{ 'x' if {condition} else 'y' }}}}", None).status == RecordStatus.BAD_PARTITION
    assert name("{{ 'x' if a | default(false) else 'y' }}", None) == "y"
    assert [name("{{ a if a else 'other' }}", value) for value in (None, "", "0")] == ["other", "other", "0"]
    assert name("{{ a | float | default(0) | int }}", "") == "0"
    assert name("{{ a * 2 }}", FolderValue("2024")) == "4048"


def test_an_object_is_printed_as_json_and_never_as_its_keys():
    record = {"meta": {"on": datetime.date(2024, 5, 1), "score": decimal.Decimal("0.80")}}
    assert "join" not in apply(Template("{{ meta }}"), record).cause
    assert "only the keys" in apply(Template("{{ meta | join(' ') }}"), record).cause
    assert apply(Template("{{ meta | tojson }}"), record) == {"text": '{"on": "2024-05-01", "score": 0.8}'}


def test_null_is_never_printed_and_corpus_text_is_never_evaluated():
    assert apply(Template("{{ text }} {{ blank }}")).status == RecordStatus.MISSING_TEXT
    assert apply(Template("{{ a | join }}"), {"a": ["x", None]}).status == RecordStatus.MISSING_TEXT
    text = r"{{ 1 + 1 }} {% raw %} <b> \n"
    assert apply(Template("{{ text }}"), {"text": text}) == {"text": text}


@pytest.mark.parametrize("expression", ["text.upper().__class__ != 1", "tags.append(1)"])
def test_the_sandbox_refuses_internals_and_changes(expression):
    result = apply(Where(expression))
    assert isinstance(result, Skip)
    assert "unsafe" in result.cause


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"where": "score >"}, "is no Jinja expression"),
        ({"where": "score = 3"}, "unexpected '='"),
        ({"where": "len(text) > 3"}, r"text \| length"),
        ({"where": "text | lenght"}, "no filter 'lenght'"),
        ({"where": "text != null"}, "null is spelt none"),
        ({"where": "lang == 'de' or 'fr'"}, "always true"),
        ({"where": "n > 0 and lang == 'de' or 'fr'"}, "always true"),
        ({"where": "lang in ('de' or 'fr')"}, "always true"),
        ({"where": "text.startswith('x') or flag or 'z'"}, "always true"),
        ({"where": "n == (1 or 3)"}, "always true"),
        ({"where": "lang != 'de' and 'fr'"}, "always true"),
        ({"template": "{title}"}, "names no column"),
        ({"template": "{{ title "}, "is no Jinja template"),
    ],
)
def test_a_bad_expression_fails_before_the_corpus_is_listed(out, settings, message):
    with pytest.raises(ConfigError, match=message):
        build_shards(DataConfig(data_files="./absent", output_dir=out, **settings))


@pytest.mark.parametrize("expression", ["score >= 3", "score == 3", "score in [3, 4]", "score * 2 - 1 > 3"])
def test_a_csvs_text_against_a_number_gets_the_remedy(stages, tmp_path, expression):
    source = write(tmp_path / "a.csv", b"text,score\na,3\nb,\nc,10\n")
    with pytest.raises(SourceError, match=r"a.csv, line 2.*score \| float >= 3"):
        stages.run(source, tmp_path / "bad", where=expression)
    assert stages.run(source, tmp_path / "out", where="score | float >= 3").manifest.counts.skipped == {
        "where": 1
    }


@pytest.mark.parametrize("settings", [{"where": "scroe > 1"}, {"template": "{{ text }}{{ scroe or '' }}"}])
def test_a_column_that_no_record_has_is_an_error_that_lists_those_found(stages, tmp_path, out, settings):
    source = write_records(tmp_path / "a.jsonl", [{"text": "a", "score": 2}])
    with pytest.raises(SourceError, match="no column 'scroe'; the columns found are 'text', 'score'"):
        stages.run(source, out, **settings)


def test_a_build_that_keeps_nothing_says_which_step_dropped_it(stages, tmp_path, out):
    source = write_records(tmp_path / "a.jsonl", [{"text": "a", "n": n} for n in range(5)])
    with pytest.raises(SourceError, match=r"--where 'n > 0' dropped 1\n  --where 'n > 9' dropped 4"):
        stages.run(source, out, where=["n > 0", "n > 9"])


@pytest.mark.parametrize("seed", range(5))
def test_the_steps_match_a_plain_model_and_the_counts_add_up(stages, tmp_path, out, seed):
    rng, records = random.Random(seed), []
    for number in range(300):
        record = {
            "title": f"t{number}",
            "body": "b",
            "score": rng.randrange(6),
            "meta": {"lang": rng.choice("ab")},
        }
        record |= {key: None for key in record if rng.random() < 0.1}
        records.append({key: value for key, value in record.items() if rng.random() > 0.1})
    limit = rng.choice([None, 20])
    manifest = stages.run(
        write_records(tmp_path / "a.jsonl", records),
        out,
        transform=lambda record: None if record.get("score") == 5 else record,
        where=["score >= 2", "meta.lang != 'b'"],
        template="{{ title }}: {{ body }}",
        max_samples=limit,
        on_error="skip",
    ).manifest

    texts, skipped = [], {"transform": 0, "where": 0, "missing_text": 0}
    for record in records:
        if len(texts) == limit:
            break
        if record.get("score") == 5:
            skipped["transform"] += 1
        elif (record.get("score") or 0) < 2 or (record.get("meta") or {}).get("lang") != "a":
            skipped["where"] += 1
        elif not (record.get("title") and record.get("body")):
            skipped["missing_text"] += 1
        else:
            texts.append(f"{record['title']}: b")
    assert (read_texts(out), manifest.counts.skipped) == (texts, skipped)
    assert manifest.counts.records == len(texts) + sum(skipped.values())


def test_fractions_nest_and_validation_is_chosen_apart_from_them_and_never_changes_sides(stages, tmp_path):
    texts = make_texts(4000, words=2)

    def sides(name, texts, **settings):
        stages.run(
            write(tmp_path / f"{name}.jsonl", jsonl(texts)), tmp_path / name, val_fraction=0.25, **settings
        )
        return [set(read_texts(tmp_path / name, split)) for split in ("train", "validation")]

    whole, tenth = sides("whole", texts), sides("tenth", texts, fraction=0.1)
    fifth, start = sides("fifth", texts, fraction=0.2, seed=1), sides("start", texts[:999] * 2, shuffle=False)
    assert whole[0] | whole[1] == set(texts)
    for side in (0, 1):
        assert tenth[side] < fifth[side] < whole[side]
        assert start[side] == whole[side] & set(texts[:999])
    sizes = [len(whole[1]), len(fifth[0]), len(fifth[1])]
    assert sizes == pytest.approx([1000, 600, 200], rel=0.15)


def test_a_dry_run_estimates_what_the_filters_keep(tmp_path, out):
    source = write_records(tmp_path / "a.jsonl", [{"a": "x", "b": "y", "n": n} for n in range(1000)])
    options = ["--text-column=a", "--text-column=b", "--where=n >= 100", "--where=n < 350", "--dry-run"]
    done = run_cli("build", source, "--tokenizer=bytes", "--out", out, *options)
    assert "the filters keep 25.0% of 1,000 sampled records" in done.stdout
    assert "--where 'n < 350' drops 65.0%" in done.stdout
    assert "250 documents" in done.stdout


@pytest.mark.parametrize(
    ("step", "value", "remedy"),
    [
        (Where('a >= "3"'), "10", "float >= 3"),
        (Where("a == true"), "True", 'lower == "true"'),
        (Where("a | float > 3"), "3,5", "decimal comma"),
        (Where('a > "0.5"'), "1e-05", "float >= 3"),
        (Where('a != "de"'), ["de"], '"de" in langs'),
        (Where('a not in ["de"]'), ["de"], '"de" in langs'),
        (Where('a != "de"'), {"lang": "de"}, "meta.lang"),
        (Where("a != 2024"), datetime.date(2024, 1, 1), "date.year"),
        (Template("{{ a }}"), ["x", None], "tojson"),
        (Template("{{ a | map('upper') }}"), ["x"], "tojson"),
        (Template("{{ a.values() }}"), {"b": "x"}, "tojson"),
        (Template("{{ a | trim }}"), ["x"], "tojson"),
        (Template("{{ a | join }}"), [{"b": "x"}], "tojson"),
        (Template("{{ 'tags: ' ~ a }}"), ["x"], "tojson"),
    ],
)
def test_what_would_be_silently_wrong_is_a_bad_record_with_its_remedy(step, value, remedy):
    result = apply(step, {"a": value})
    assert result.is_error
    assert remedy in result.cause


@pytest.mark.parametrize("value", ["a or b or 'en'", "a == '' and b or 'en'", "b != '' and 'other' or 'en'"])
def test_or_may_give_a_value_for_empty_columns(value):
    step = Where(f"({value}) == 'en'")
    assert not isinstance(apply(step, {"a": "", "b": ""}), Skip)
    assert isinstance(apply(step, {"a": "", "b": "de"}), Skip)


def random_condition(rng, depth):
    """It reads the same in Jinja and in SQL, but for `none`."""
    if not depth:
        a, b = rng.sample("abc", 2)
        forms = [
            a,
            f"{a} > 0",
            f"{a} != {b}",
            f"{a} + {b} < 2",
            f"-{a} == -1",
            f"{a} is none",
            f"{a} is not none",
        ]
        return rng.choice([*forms, f"{a} in (1, 2)", f"{a} not in (0, {b})"])
    left, right = (random_condition(rng, rng.randrange(depth)) for _ in range(2))
    return rng.choice([f"({left} and {right})", f"({left} or {right})", f"(not {left})"])


@pytest.mark.parametrize("seed", range(4))
def test_nulls_are_sqlites(seed):
    rng, rows = random.Random(seed), list(itertools.product([None, 0, 1, 2], repeat=3))
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        database.execute("create table t (a, b, c)")
        database.executemany("insert into t values (?, ?, ?)", rows)
        for condition in (random_condition(rng, 4) for _ in range(50)):
            results = [apply(Where(condition), dict(zip("abc", row, strict=True))) for row in rows]
            assert not any(each.is_error for each in results if isinstance(each, Skip)), condition
            kept = [row for row, each in zip(rows, results, strict=True) if isinstance(each, dict)]
            query = f"select * from t where {condition.replace('none', 'null')}"
            assert kept == database.execute(query).fetchall(), condition


def test_a_column_is_lacking_only_where_it_would_have_decided():
    step = Where("stars > 10 or (stars > 5 and score > 3)")
    results = [apply(step, {"stars": stars}) for stars in (50, 7, 1)]
    assert isinstance(results[0], dict)
    assert [each.columns_found for each in results[1:]] == [("stars",), None]


@pytest.mark.parametrize("template", ["{{ text | default(content) }}", "{{ content or text | trim }}"])
def test_a_corpus_may_lack_a_column_that_another_stands_in_for(stages, tmp_path, out, template):
    stages.run(write(tmp_path / "a.jsonl", jsonl("ab")), out, template=template)
    assert read_texts(out) == ["a", "b"]


def test_a_file_without_the_column_stops_the_build(stages, tmp_path, out):
    write_records(tmp_path / "in/a.jsonl", [{"text": "a", "topic": "art"}] * 500)
    write(tmp_path / "in/b.jsonl", jsonl("b"))
    with pytest.raises(SourceError, match=r"a file would be lost.*b.jsonl.*no column 'topic'"):
        stages.run(tmp_path / "in", out, where='topic != "law"')


def test_the_summary_says_which_condition_dropped_nothing(stages, tmp_path, out):
    source = write_records(
        tmp_path / "a.jsonl", [{"text": each, "topic": each} for each in ("law", "art", "x")]
    )
    built = stages.run(source, out, where=['topic != "Law"', 'topic != "x"'])
    assert built.remarks == ["""--where 'topic != "Law"' dropped no record"""]


TYPED = pa.table(
    {
        "text": list("abcd"),
        "dec": pa.array([*map(decimal.Decimal, ("0.80", "0.79", "0.10")), None], pa.decimal128(3, 2)),
        "meta": pa.array(
            [{"lang": "de"}, {"lang": "en"}, {"x": "y"}, None], pa.map_(pa.string(), pa.string())
        ),
        "date": [datetime.datetime(2023, 12, 31), datetime.datetime(2024, 1, 1), None, None],
        "json": pa.array(['{"n": 1}', '{"n": 2}', '{"n": null}', None], pa.json_()),
    }
)


@pytest.mark.parametrize(
    ("where", "reference"),
    [
        ("dec >= 0.8", pc.field("dec") >= decimal.Decimal("0.8")),
        ("dec * 0.5 in [0.05, 0.4]", pc.field("text").isin(["a", "c"])),
        ("meta.lang != 'de'", pc.map_lookup(pc.field("meta"), pa.scalar("lang"), "first") != "de"),
        ("date.year < 2024", pc.year(pc.field("date")) < 2024),
        ("json.n > 1", pc.field("text") == "b"),
        ("(json | from_json).n > 1", pc.field("text") == "b"),
    ],
)
def test_arrows_types_are_compared_as_pyarrow_does(stages, tmp_path, out, where, reference):
    pq.write_table(TYPED, tmp_path / "a.parquet")
    stages.run(tmp_path / "a.parquet", out, where=where)
    assert read_texts(out) == TYPED.drop_columns("json").filter(reference)["text"].to_pylist()
