"""Made-up URLs and commands, alone and in sentences, with SECRET wherever a secret may be."""

import json
import os
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import instrument
from datapipes import IterableWrapper
from datapipes.storage.urls import cause_of
from instrument.base.urls import expect_members, without_secrets

seeded = settings(derandomize=True, max_examples=300, deadline=None, database=None)


def joined(*parts):
    parts = (st.just(each) if isinstance(each, str) else each for each in parts)
    return st.tuples(*parts).map("".join)


def maybe(*parts):
    return st.just("") | joined(*parts)


def secret(odd):
    return st.lists(st.sampled_from(["SECRET", *odd]), max_size=5).map(
        lambda middle: f"SECRET{''.join(middle)}SECRET"
    )


SCHEMES = st.sampled_from(["http://", "https://", "s3://", "https:/", "zip://a::ftp://"])
HOSTS = st.sampled_from(["host", "a.b-c.org:8080", "[::1]:80", "127.0.0.1"])
USERS = maybe(
    st.sampled_from(["me", "me@corp.org", "o'brien", "Jo Doe"]),
    ":",
    # With both, `me:p@ss/word@host` is also the user me:p at the host ss.
    secret("@:'\" #%1") | secret("/?:'\" #%1"),
    "@",
)
PATHS = joined("/", st.text("ab/ '\"#(),=&é", max_size=8))
QUERIES = joined(
    st.sampled_from(["?", "#", "#/route?"]),
    maybe("a=", secret(" '\"/?#@:;,()"), "&"),
    maybe("next=https://other/b?c=SECRET&"),
    "sig=",
)
SENTENCES = ["could not read {} at all", "get({!r}, 3)", "'{}' is empty", "x_{}: gone", "a\n{}\nb"]


@seeded
@given(joined(SCHEMES, USERS, HOSTS, PATHS, QUERIES, secret(" '\"/?#@=+%")))
def test_no_url_keeps_a_secret(url):
    shown = without_secrets(url)
    assert "SECRET" not in shown and without_secrets(shown) == shown


@seeded
@given(
    joined(SCHEMES, USERS, HOSTS, PATHS, QUERIES, secret("'/?#@=+%")), st.sampled_from(SENTENCES)
)
def test_nor_does_one_in_a_sentence(url, sentence):
    assert "SECRET" not in without_secrets(sentence.format(url))


@seeded
@given(
    SCHEMES,
    maybe(st.text("ab1.", min_size=1), maybe(":", st.text("ab1%@:-", min_size=1)), "@"),
    joined(HOSTS, maybe("/", st.text("ab1/.@%=:{}-").filter(lambda path: ":/" not in path))),
    maybe("?a", st.text("ab1=&%/:@+.-")),
)
def test_an_ordinary_url_is_shown_as_stored_states_have_it(scheme, user, address, query):
    shown = without_secrets(scheme + user + address + query)
    assert shown == scheme + address + ("?..." if query else "")


@seeded
@given(
    st.sampled_from(
        [
            "pipe:curl -s -u me:{} https://host/a.tar",
            "pipe: curl -H 'Authorization: Bearer {}' https://host/a.tar || true",
            'pipe:sshpass -p "a {}" ssh host cat /data/a.tar',
            "pipe:ACCESS_KEY={} aws s3 cp s3://bucket/a.tar -",
            "pipe:wget --password={} -O - https://host/a.tar",
            "pipe:curl -u me:/{} https://host/a.tar",
            "pipe:curl\t-u me:{}\thttps://host/a.tar",
            "pipe:curl -s\n  -u me:{} https://host/a.tar",
            "cannot open pipe:curl \\\n  -u me:{} \\\n  https://host/a.tar",
            "pipe:mysql -p{} < /data/a.tar",
            "'pipe:echo {} | gpg -d /data/a.tar' is empty",
        ]
    ),
    secret("/+=:@-1"),
)
def test_a_command_keeps_its_file_and_no_password(command, password):
    shown = without_secrets(command.format(password))
    assert "SECRET" not in shown and without_secrets(shown) == shown
    assert "a.tar" in shown or command.startswith("'")


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("pipe:curl -s -L https://host/a-{00..99}.tar || true", None),
        ("pipe:aws s3 cp s3://bucket/a.tar -", None),
        ("Broken pipe: nobody reads it", None),
        ("in pipe:cat /data/a.tar\nit is cut off", None),
        ("s3://bucket/C#Notes/Track#1 Final.wav", None),
        ("https://host/a.parquet#12", None),
        ("Is https://host/a down? Ask me@corp.org", None),
        ("https://host/file#Ab3dEf", "https://host/file?..."),
        ("https://host/a?x=1\n", "https://host/a?...\n"),
        ("'https://h/a?x=1 2', line 3: it is bad", "'https://h/a?...', line 3: it is bad"),
        ("copy s3://a/b?x=1 to s3://c/d?y=2&z=3 now", "copy s3://a/b?... to s3://c/d?... now"),
        ('{"url":"https://h/a?x=1","n":2}', '{"url":"https://h/a?...","n":2}'),
    ],
)
def test_what_is_no_secret_stays(text, shown):
    assert without_secrets(text) == (shown or text)


def test_an_error_that_quotes_only_the_path_loses_the_query():
    error = OSError("retries exceeded with url: /a?name=UTF-8''a&sig=SECRET (refused)")
    assert cause_of(error) == "OSError: retries exceeded with url: /a?... (refused)"


@pytest.mark.parametrize("tail", ["?a=b c&sig=SECRET/SECRET", "#key=SECRET"])
def test_an_archives_member_keeps_its_name(tail):
    expect_members(archive := f"https://me:SECRET@host/my a.tar{tail}")
    assert without_secrets(os.path.normpath(f"{archive}/b.txt")) == "https:/host/my a.tar?.../b.txt"


def test_keys_and_states_lose_them():
    url = "https://me@corp.org:SECRET/SECRET@host/o'brien notes#1.txt?a=b c&sig=SECRET"
    with instrument.profile() as prof:
        items = iter(IterableWrapper([url, url]).with_key(str))
        assert next(items) == url
    assert {e.sample_key for e in prof.events()} == {"https://host/o'brien notes#1.txt?..."}
    assert "SECRET" not in json.dumps(items.state_dict())


@pytest.mark.parametrize(
    "piece",
    [
        *("ab://c:d ", "ab://c:d", "ab://c d?e ", "'ab://c?d", "http://a#B ", "ab://c?..."),
        *("ab://c? ", "#", "?", "&a", ":", " ", "@", "'", "'.", "a/", 'pipe:a "', "ab:/a:b@"),
    ],
)
def test_time_grows_with_the_length(piece):
    """Scanning the rest again for each piece would take minutes."""
    many = piece * (100_000 // len(piece))
    began = time.process_time()
    for text in (f"@ab://{many}", f"a 'http://b/?{many}@", f"pipe:a {many}"):
        without_secrets(text)
    assert time.process_time() - began < 5
