"""Chats and tasks as sources."""

import json
from dataclasses import replace

import pytest

from megatron_ernie.data.held_out import HeldOut
from megatron_ernie.data.indexing.preparing import write_manifest, write_shard
from megatron_ernie.data.reading.records import read_records
from megatron_ernie.data.reading.tasks import Task
from megatron_ernie.data.settings import DataSettings
from megatron_ernie.errors import UserError
from megatron_ernie.inference.request import Request
from megatron_ernie.sequence.document import Piece
from megatron_ernie.tokenizers.bpe import BpeTokenizer
from megatron_ernie.tokenizers.bundle import Tokenizers, open_tokenizers
from megatron_ernie.tokenizers.text import load_text_tokenizer
from tests.checkpoint.support import save_tokenizer
from tests.data.curation.support import prepare
from tests.data.media import assert_same, fakes, index_media, media_documents, picture, sound
from tests.data.support import END, START, CharacterTokenizer, corpus, write_jsonl

IMAGE, SOUND = {"type": "image", "path": "media/a.png"}, {"type": "audio", "path": "media/a.wav"}
CALL = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]}
ANSWER = [{"role": "tool", "tool_call_id": "1", "content": "7"}, {"role": "assistant", "content": "b"}]


class Characters(CharacterTokenizer):
    end_ids = (END,)

    def encode_prompt(self, text):
        return [START, *map(ord, text)]


def chat(*contents, roles=("user", "assistant") * 4):
    return {"messages": [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]}


def write(path, *lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def with_media(folder, *lines):
    picture(folder / "media" / "a.png", 7)
    sound(folder / "media" / "a.wav", 3, 20)
    return write(folder / "chats.jsonl", *lines).parent


def shown(document):
    """The inputs, with each trained piece in brackets, and its last target after a bar."""

    def show(part):
        if not isinstance(part, Piece):
            return f"({type(part).__name__})"
        text = "".join(map(chr, part.tokens)).translate({START: "^", END: "$"})
        return f"[{text[:-1]}|{text[-1]}]" if part.trained else text[: part.length]

    return "".join(map(show, document))


def trained_on(path, seq_len=128, **settings):
    stream = index_media(path, fakes(Characters(0.5)), **settings).train_stream(seq_len, 1, seed=0)
    stream.batch(range(8))
    return set(map(shown, media_documents(stream, range(32))))


@pytest.mark.parametrize(
    "line, expected",
    [
        (chat("a", "b", "c", "de", "unanswered"), "^user\na$^assistant[\nb|$]$^user\nc$^assistant[\nde|$]"),
        (chat("s", "t", "b", roles=("system", "tool", "assistant")), "^system\ns$^tool\nt$^assistant[\nb|$]"),
        (
            {"tools": [{"f": 1}], "messages": [*chat("a")["messages"], CALL, *ANSWER]},
            '^tools\n[{"f": 1}]$^user\na$^assistant[\n<call>{"name": "f", "arguments": {}}\n|$]$'
            "^tool\n7$^assistant[\nb|$]",
        ),
        (chat(["a", IMAGE, SOUND, "b"], "c"), "^user\na(Seen)(Heard)b$^assistant[\nc|$]"),
        (chat("a", [IMAGE]), "^user\na$^assistant\n(Drawn)"),
        (chat("a", ["b", IMAGE, "c", SOUND]), "^user\na$^assistant[\nb|$](Drawn)[^c|$](Spoken)"),
        ({"prompt": "1+1=?", "solution": "1+1=2", "answer": 2}, "^1+1=[?1+1=2|$]"),
        ({"prompt": "R?", "solution": "Hm", "answer": "no", "inputs": IMAGE["path"]}, "(Seen)^R[?Hm\nAnswer: no|$]"),
    ],
)
def test_only_the_assistant_is_trained_and_its_media_are_generated(tmp_path, line, expected):
    assert trained_on(with_media(tmp_path, line) / "chats.jsonl") == {expected}


def test_a_folders_media_belong_to_the_chats_that_name_them(tmp_path):
    indexed = index_media(with_media(tmp_path, chat([IMAGE, SOUND], "b")), fakes(Characters()))
    assert [each.name for each in indexed.mixture(64)] == ["chat"]


def test_a_chat_is_whole_or_left_out_with_a_count(tmp_path, caplog):
    path = write(tmp_path / "a.jsonl", chat("a", "b" * 14), chat("a", "b" * 15), chat("a", "b", "c", "d"))
    assert trained_on(path, seq_len=33) == {f"^user\na$^assistant[\n{'b' * 14}|$]"}
    assert "2 of 3 records, as too long for a sequence of 33. All would fit in 41." in caplog.text


def test_chats_mix_with_text_and_are_held_out(tmp_path):
    write(tmp_path / "chats.jsonl", *(chat(f"q{n}", f"a{n}") for n in range(30)))
    write_jsonl(tmp_path / "text.jsonl", [f"text {n}" for n in range(30)])
    indexed = index_media(tmp_path, fakes(Characters()), valid_fraction=0.3)
    stream, valid = indexed.train_stream(64, 0, 0, {"text": 3, "chat": 1}), indexed.valid_stream(64, 0)
    documents = media_documents(stream, range(128))
    trained, held = set(map(shown, documents)), set(map(shown, media_documents(valid, range(valid.sequences))))
    assert held and not trained & held and len(trained | held) == 30
    assert sum(part.length for each in documents for part in each) / (128 * 64) == pytest.approx(0.25, abs=0.01)


def test_a_task_trains_what_evaluation_sends_and_an_answer_that_counts(tmp_path, sample_data):
    path, tokenizer = sample_data / "tasks" / "gsm8k-valid.jsonl", BpeTokenizer([(0, n) for n in range(128)], 0.5)
    (tasks,) = HeldOut([str(path)], "text", None).tasks.values()
    stream = corpus(path, valid=path).index(Tokenizers(tokenizer)).valid_stream(4096, 0)
    documents = media_documents(stream, range(stream.sequences))
    trained = {(*asked.tokens.tolist(),): reply.tokens[1:].tolist() for asked, reply in documents}
    for task in tasks:
        *response, end = trained[(*tokenizer.encode_prompt(task.prompt),)]
        assert end == tokenizer.end_id and task.is_solved_by(text := tokenizer.decode(response))
        assert text.startswith(task.solution) and task.encode(tokenizer)[1] == [*response, end]


def test_a_solution_that_marks_another_answer_is_refused():
    with pytest.raises(UserError, match="line 3: the solution marks '5' as its answer, and not '4'"):
        Task("?", "4", "line 3", "Answer: 5").response()


def test_prepared_chats_with_media_give_the_raw_batches(tmp_path):
    raw, tokenizers = with_media(tmp_path / "raw", chat(["a", IMAGE], [SOUND]), chat("c", "d")), fakes(Characters())
    write_shard(tmp_path / "out", "0", read_records(raw / "chats.jsonl"), tokenizers, DataSettings(train="unused"))
    write_manifest(tmp_path / "out", ["0"], tokenizers)
    streams = (index_media(path, tokenizers).train_stream(64, 1, 0) for path in (raw, tmp_path / "out"))
    assert_same(*(stream.batch(range(16)) for stream in streams))


def test_preparing_keeps_short_tasks_and_chats_that_share_a_system_prompt(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    system, roles = " ".join(f"rule{n}" for n in range(12)), ("system", "user", "assistant")
    chats = write(tmp_path / "chats.jsonl", *(chat(system, f"q{n % 20}", "a", roles=roles) for n in range(21)))
    tasks = write(tmp_path / "tasks.jsonl", *({"prompt": f"{n}=?", "answer": n} for n in range(9)))
    assert list(prepare([chats, tasks], chunk_bytes=1024)) == [f"{chats}, line 21"]
    tokenizers = open_tokenizers(next((tmp_path / "out").rglob("tokenizers")))
    raw, prepared = (corpus(path).index(tokenizers).mixture(512) for path in ([chats, tasks], "out"))
    assert [each.documents for each in raw] == [21, 9] and [each.documents for each in prepared] == [20, 9]
    assert raw[1].positions == prepared[1].positions


def test_another_template_is_other_data(tmp_path):
    save_tokenizer(tmp_path / "one")
    one = Tokenizers(load_text_tokenizer(tmp_path / "one"))
    other = replace(one, text=load_text_tokenizer(tmp_path / "one"))
    other.text.config["chat_template"] = "Hello." + other.text.config["chat_template"]
    chats, text = write(tmp_path / "a.jsonl", chat("a", "b")), write_jsonl(tmp_path / "b.jsonl", ["a"])
    assert corpus(text).index(one).fingerprint == corpus(text).index(other).fingerprint
    first, second = corpus(chats).index(one), corpus(chats).index(other)
    assert first.fingerprint != second.fingerprint and second.train_tokens == first.train_tokens + len("Hello.")
    write_shard(tmp_path / "out", "0", read_records(chats), one, DataSettings(train="unused"))
    write_manifest(tmp_path / "out", ["0"], one)
    with pytest.raises(UserError, match="another chat template"):
        corpus(tmp_path / "out").index(other)


@pytest.mark.parametrize(
    "line, cause",
    [
        ({"text": "a"}, "has no list of messages"),
        (chat("a"), "needs a turn of the assistant"),
        (chat("a", "b", roles=("human", "gpt")), "message 1 is .*human.* system, user, assistant, tool"),
        (chat("a", None), "message 2 is .*null"),
        (chat("a", " "), "says nothing"),
        (chat([{"type": "image", "path": "../a.png"}], "b"), "outside this file's folder"),
        (chat([IMAGE], "b"), "does not exist"),
        ({"messages": [{"role": "assistant", "content": None, "tool_calls": [{}]}]}, "has the tool call {}"),
        ({"messages": [{"role": "assistant", "content": "a", "function_call": "f"}]}, "'function_call', which is not"),
        ({"messages": [{"role": "assistant", "content": "a", "weight": 0}]}, "'weight'"),
        ({"prompt": "a", "answer": "b", "inputs": ["/a.png"]}, "outside this file's folder"),
    ],
)
def test_a_flaw_is_named_with_its_file_and_line(tmp_path, line, cause):
    with pytest.raises(UserError, match=rf"a\.jsonl, line 2.*{cause}"):
        corpus(write(tmp_path / "a.jsonl", chat("a", "b"), line)).survey()


def test_a_request_with_tools_has_the_turns_of_the_same_chat_in_a_file(tmp_path):
    line = {"tools": [{"f": 1}], "messages": [*chat("a")["messages"], CALL, *ANSWER]}
    (record,) = read_records(write(tmp_path / "a.jsonl", line))
    turns = Request(messages=line["messages"][:-1], tools=line["tools"]).turns()
    assert [role for role, _ in turns] == ["tools", "user", "fields", "assistant", "fields", "tool"]
    assert tuple(part for turn in turns for part in turn.parts) == record.parts[:-1]


def test_a_later_start_reads_chats_again_only_to_find_the_media_that_they_name(tmp_path, monkeypatch):
    def write(name, content):
        messages = [{"role": "user", "content": content}, {"role": "assistant", "content": "yes"}]
        (tmp_path / name).write_text(json.dumps({"messages": messages}))
        return tmp_path / name

    def names(path):
        return [each.key for each in corpus(path).survey().all_train.catalogs]

    picture(tmp_path / "a.png", 1)
    plain, pictured = write("plain.jsonl", "well?"), write("pictured.jsonl", [{"path": "a.png"}, "red?"])
    before = names(plain), names(pictured)
    picture(tmp_path / "a.png", 2)
    assert names(pictured) != before[1]
    monkeypatch.delattr("megatron_ernie.data.indexing.catalog.files_behind")
    assert names(plain) == before[0]
