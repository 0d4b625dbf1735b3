import pytest

from tests.data.media import clip, picture, sound
from tests.data.support import unique_texts, write_jsonl


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """Indexes are named by content, so each test needs a cache of its own to build any."""
    home = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(home))
    return home / "megatron-ernie" / "data"


@pytest.fixture(scope="session")
def mixed(tmp_path_factory):
    """Text, 40 pictures, 12 sounds of three speakers, and 3 clips. A file's name is its caption."""
    folder = tmp_path_factory.mktemp("mixed")
    write_jsonl(folder / "text.jsonl", unique_texts(70))
    for number in range(40):
        picture(folder / "pictures" / f"p{number:02}.png", number, f"p{number:02}")
    for number in range(12):
        sound(folder / "sounds" / f"s{number:02}.wav", 3 + number, 10 * number, f"s{number:02}", f"v{number % 3}")
    for number in range(3):
        clip(folder / "clips" / f"c{number}.mp4", 5 + 2 * number, f"c{number}")
    return folder
