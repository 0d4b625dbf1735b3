"""Text that the tokenizers' tests share."""

import random
from pydoc_data.topics import topics

CHINESE = "我们今天去北京大学，莫名其妙，中华人民共和国的首都是北京。一个人一天一本书！"
AWKWARD = [
    "",
    " ",
    "a  b   \n\n\t c \r\n\r\n",
    "😀 👨‍👩‍👧 𠮷野家 \U0010ffff",
    "line\u2028separator\u2029\x85",
    "\0nul\0\0",
    "\ufeffmark\ufffe\uffff\ufffd",
    "e\u0301 नमस्ते مرحبا こんにちは 한국어 ＡＢ１２",
    "<|endoftext|><s></s>",
    " 2024-01-31 3.14",
    # In UTF-16BE this is "the function", moved by one byte.
    (b"A" + "the function".encode("utf-16-be") + b"\0").decode("utf-16-be"),
    *(" " + character * 200 for character in "a北😀 -\n"),
]


def corpus():
    """English prose and code, some Chinese and some emoji."""
    return [text for _, text in sorted(topics.items())[:25]] + [CHINESE, "😀😀 👨"] * 20


def jumbled(count, seed=0):
    """Short texts that mix common fragments with code points from anywhere."""
    rng = random.Random(seed)
    fragments = [" ", " ", "\n", "the", "tion", "北京", "一", "，", "7", "__", "😀"]

    def fragment():
        point = rng.randrange(rng.choice([0x100, 0x10000, 0x110000]))
        return rng.choice(fragments) if rng.random() < 0.6 or 0xD800 <= point < 0xE000 else chr(point)

    return ["".join(fragment() for _ in range(rng.randrange(40))) for _ in range(count)]


def encode_each(tokenizer, texts, seeds=None):
    """A list of ids for each text."""
    ids, lengths = tokenizer.encode(texts, seeds)
    ends = lengths.cumsum()
    return [ids[start:end].tolist() for start, end in zip(ends - lengths, ends, strict=True)]
