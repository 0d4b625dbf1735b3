"""`ernie report`, judged by the page that it writes."""

import base64
import io
import json
import shutil
import wave
from html.parser import HTMLParser
from itertools import count

import av
import pytest
from PIL import Image

import megatron_ernie
from benchmarks.ranks import run_ranks
from megatron_ernie.analysis.report import page as rendering
from megatron_ernie.analysis.report.history import History
from megatron_ernie.analysis.report.write import write_report
from megatron_ernie.analysis.routing import GROUPS
from megatron_ernie.data.reading import synthetic
from megatron_ernie.data.streaming.mixture import CLASSES
from tests.data.support import write_jsonl
from tests.support.job import Job
from tests.support.media_model import export_media_model

MARKUP = '"><script>$_^$</script>&lt;'
QUICK = "--positions", 700


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(file.read_text(encoding="utf-8"))
        self.text = " ".join(" ".join(self.texts).split())
        self.sections = [attributes["id"] for attributes in self.all("section")]

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)

    def all(self, tag):
        return [attributes for name, attributes in self.tags if name == tag]

    def files(self, media_type):
        sources = (attributes.get("src", "").partition(";base64,") for _, attributes in self.tags)
        return [base64.b64decode(content) for kind, _, content in sources if kind == f"data:{media_type}"]


@pytest.fixture(scope="module")
def media_run(tmp_path_factory):
    """Of four modalities, with its report and samples. Its name, its texts and its captions hold markup."""
    folder, numbers = tmp_path_factory.mktemp("report"), count()
    job, run = Job(folder), folder / "<img src=x> $_^$"
    for part in ("train", "valid"):
        write_jsonl(folder / part / "texts.jsonl", [f"<iframe>{next(numbers)} and so on" for _ in range(40)])
        for kind in ("images", "clips", "sounds"):
            samples = getattr(synthetic, kind)(2)
            captioned = ((suffix, content, {"text": f"{MARKUP}{next(numbers)}"}) for suffix, content, _ in samples)
            synthetic.write_shard(folder / part / f"{kind}.tar", captioned)
    job.train(
        *(f"run.dir={run}", f"data.train={folder / 'train'}", f"data.valid={folder / 'valid'}"),
        *(f"model={{init_from: {export_media_model(folder / 'origin')}}}", "tokenizers=null", "data.valid_fraction=0"),
        *("train.steps=2", "train.seq_len=200", f"train.mixture={json.dumps(dict.fromkeys(CLASSES, 1))}"),
    )
    write_report(History(run), run / "report.html", folder / "samples", (), 700, device="cpu")
    return run


@pytest.fixture
def text_run(trained, tmp_path):
    return shutil.copytree(trained / "run", tmp_path / "run")


@pytest.fixture
def no_plots(monkeypatch):
    """Drawing is most of a tiny report's time."""
    monkeypatch.setattr(rendering.plots, "_finish", lambda title, _: rendering.plots.Plot(title, b""))


def test_the_page_has_every_modalitys_curves_routing_and_sub_models(media_run):
    page = Page(media_run / "report.html")
    assert page.sections == ["loss", "throughput", "samples", "routing", "sub-models"]
    assert {
        *("Text loss", "Image loss", "Video loss", "Audio loss", "Tokens a second", "Entropy of use"),
        *(f"Use of the experts: {group}" for group in GROUPS),
        "Overlap of the most used experts",
        *("Fewer layers", "Fewer experts", "A lower top-k", "All three"),
    } <= {image["alt"] for image in page.all("img")}
    last = json.loads((media_run / "metrics.jsonl").read_text().splitlines()[-1])
    assert f"{last['valid/loss/video']:.3f} video validation loss, step 2" in page.text


def test_the_page_runs_no_script_and_fetches_nothing(media_run):
    page = Page(media_run / "report.html")
    (policy,) = (each["content"] for each in page.all("meta") if each.get("http-equiv") == "Content-Security-Policy")
    assert policy.startswith("default-src 'none';") and "script" not in policy and "http" not in policy
    links = [value for _, each in page.tags for name, value in each.items() if name in ("src", "href")]
    assert links and all(link.startswith(("data:", "#")) for link in links)


def test_markup_in_captions_prompts_and_names_stays_text(media_run):
    page = Page(media_run / "report.html")
    assert not page.all("script") and not page.all("iframe")
    assert page.text.count(MARKUP) == 12
    assert page.text.count(media_run.name) == 2 and "<iframe>" in page.text


def test_the_samples_are_in_formats_that_browsers_play(media_run):
    page = Page(media_run / "report.html")
    pictures, clips, sounds = (page.files(kind) for kind in ("image/png", "video/mp4", "audio/wav"))
    assert [Image.open(io.BytesIO(each)).size for each in pictures] == [(16, 16)] * 6
    for clip in clips:
        frames = list((container := av.open(io.BytesIO(clip))).decode(video=0))
        assert (container.streams.video[0].codec.name, frames[0].format.name) == ("h264", "yuv420p") and frames[1:]
    for sound in sounds:
        with wave.open(io.BytesIO(sound)) as file:
            assert file.getnframes() and file.getframerate() == 16_000
    assert len(clips) == len(sounds) == 6


def test_the_files_that_are_left_are_the_models_own_and_those_of_the_page(media_run, tmp_path):
    page, folder = Page(media_run / "report.html"), media_run.parent / "samples"
    for name, kind in {"image-1.png": "image/png", "video-2.mp4": "video/mp4", "audio-1.wav": "audio/wav"}.items():
        assert (folder / name).read_bytes() in page.files(kind)
    assert (folder / "text-1.txt").read_text().startswith("<iframe>")
    prompt = next(text for text in page.texts if text.startswith(MARKUP))
    megatron_ernie.load(media_run, device="cpu").generate(prompt, to="image", seed=3).save(tmp_path / "own.png")
    assert (tmp_path / "own.png").read_bytes() == (folder / "image-1.png").read_bytes()


def test_prepared_data_gives_prompts_though_it_keeps_no_files(media_run, ernie, tmp_path, no_plots):
    config, prepared = tmp_path / "prepare.json", str(tmp_path / "prepared")
    steps = {"out": prepared, "workers": 1} | dict.fromkeys(("heuristics", "media_size", "duplicates"), False)
    data = {"train": str(media_run.parent / "valid"), "media_variants": 1}
    config.write_text(json.dumps({"data": data, "tokenizers": str(media_run), "prepare": steps}))
    assert ernie("data", "prepare", config)[0] == 0
    assert ernie("report", media_run, "--data", prepared, "--out", tmp_path / "page.html", *QUICK)[0] == 0
    page = Page(tmp_path / "page.html")
    assert (page.text.count(MARKUP), len(page.files("image/png")), len(page.files("audio/wav"))) == (6, 2, 2)
    assert "Use of the experts: video understanding" in page.text


def report_on_ranks(_, run):
    write_report(History(run), run / "ranks.html", None, (), 700, device="cpu", tp=2, ep=2)


def test_two_ranks_write_the_page_of_one(text_run, ernie, no_plots):
    assert ernie("report", text_run, *QUICK, "--device", "cpu")[0] == 0
    run_ranks(2, report_on_ranks, text_run)
    page = Page(text_run / "report.html")
    assert page.sections == ["loss", "throughput", "samples", "routing", "sub-models"]
    assert page.text == Page(text_run / "ranks.html").text


def test_a_run_without_a_checkpoint_gets_its_curves_and_says_so(text_run, ernie, no_plots):
    shutil.rmtree(text_run / "checkpoints")
    status, output, _ = ernie("report", text_run)
    page = Page(text_run / "report.html")
    assert (status, page.sections) == (0, ["loss", "throughput"])
    assert "no checkpoint yet" in output and "no checkpoint yet" in page.text
    (text_run / "metrics.jsonl").write_text("")
    assert ernie("report", text_run)[0] == 0
    assert "at step 0 of 120" in Page(text_run / "report.html").text


def test_skipped_steps_are_named_and_the_others_are_drawn(text_run, ernie, no_plots):
    shutil.rmtree(text_run / "checkpoints")
    lines = (file := text_run / "metrics.jsonl").read_text().splitlines(keepends=True)
    for skipped, named in (([1, 7, 120], "3, which the curves leave out: 1, 7, 120"), (range(1, 121), "19, 20, …")):
        for step in skipped:
            lines[step - 1] = json.dumps({"step": step, "skipped": 1}) + "\n"
        file.write_text("".join(lines))
        assert ernie("report", text_run)[0] == 0
        page = Page(text_run / "report.html")
        assert named in page.text and "at step 120 of 120" in page.text
        assert ("Text loss" in page.text) == (len(skipped) < 120)


def test_rewards_get_a_section(text_run, ernie):
    shutil.rmtree(text_run / "checkpoints")
    lines = [{"step": step, "reward": -10 * step, "rewards/failed": 0} for step in (1, 2)]
    (text_run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert ernie("report", text_run)[0] == 0
    page = Page(text_run / "report.html")
    assert page.sections == ["reward"] and b">-20<" in page.files("image/svg+xml")[0].replace("\u2212".encode(), b"-")


def test_held_out_data_serves_and_the_run_resumes_beside_its_report(job, ernie, no_plots):
    run = job.train("train.stop_at=2")
    assert ernie("report", run, *QUICK)[0] == 0
    page = Page(run / "report.html")
    assert "routing" in page.sections and "at step 2 of 6" in page.text
    assert History(job.train()).step == 6

    job.corpus.unlink()
    assert ernie("report", run, *QUICK)[0] == 0
    assert "need validation data" in (text := Page(run / "report.html").text) and "corpus.jsonl does not exist" in text


def test_without_validation_data_the_page_says_what_it_lacks_and_data_fills_it(job, ernie, no_plots):
    run = job.train("train.steps=1", "data.valid_fraction=0")
    assert ernie("report", run)[0] == 0
    page = Page(run / "report.html")
    assert page.sections == ["loss", "throughput", "samples"] and "neither data.valid nor" in page.text
    assert ernie("report", run, "--data", job.corpus, "--positions", 48)[0] == 0
    assert "Where the routers sent 48 validation positions" in Page(run / "report.html").text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "nowhere does not exist"),
        (["run/checkpoints"], "run/checkpoints is not a run folder"),
        (["run", "--data", "absent.jsonl"], "absent.jsonl"),
        (["run", "--out", "run/metrics.jsonl"], "ends in .html"),
        (["run", "--out", "run/run.json/page.html"], "Name another place with --out"),
        (["run", "--tp", "2"], "torchrun --nproc-per-node 2"),
    ],
)
def test_a_mistake_is_named_and_leaves_the_old_page(text_run, ernie, monkeypatch, no_plots, arguments, message):
    monkeypatch.chdir(text_run.parent)
    (text_run / "report.html").write_text("old")
    status, _, errors = ernie("report", *arguments, *QUICK)
    assert status == 2 and message in errors
    assert (text_run / "report.html").read_text() == "old"
