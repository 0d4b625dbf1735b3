import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.ranks import run_ranks
from megatron_ernie.errors import DamagedRecordError, UserError
from megatron_ernie.media.file import MediaFile
from megatron_ernie.parallel.world import World
from megatron_ernie.tokenizers.fit_settings import FitSettings
from megatron_ernie.training.fitting.job import Job
from megatron_ernie.training.fitting.loop import fit
from megatron_ernie.training.fitting.pool import Pool
from megatron_ernie.training.folder import hold

SETTINGS = FitSettings(steps=6, global_batch=5, lr=0.01, warmup_steps=2, checkpoint_every=2, valid_every=3)


@pytest.fixture
def files(tmp_path):
    """Seven items of two shapes."""
    for number in range(7):
        np.save(tmp_path / f"{number}.npy", np.random.default_rng(number).normal(size=(2 + number % 2, 4)))
    return [(MediaFile(tmp_path / f"{number}.npy"), None) for number in range(7)]


def decode(file, header, variant):
    return np.load(file.path).astype(np.float32) + (variant or 0) % 7 / 10


def train(world, folder, files, settings=SETTINGS, seed=0, fail_at=None, phase="first", precision="fp32"):
    """An autoencoder with noise, a loss of the whole step, and a discriminator from step 3."""
    job = Job(folder, world, seed=seed, precision=precision)
    with job.seeded("toy"):
        network, critic = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)), nn.Linear(4, 1)

    def losses(step):
        if step.number == fail_at:
            raise KeyboardInterrupt
        total = 0
        for items in step.by_shape():
            real = step.stack(item.data for item in items)
            fake = network(real + step.stack(item.random.random(item.data.shape, np.float32) for item in items))
            total = total + fake.mean(1).sum(0)
            yield {"loss": (fake - real).square().mean((1, 2)), f"rows/{real.shape[1]}": torch.ones(len(items))}
            if step.number >= 3:
                verdict = critic(fake)
                fooled = (F.softplus(verdict) + F.softplus(-critic(real))).mean((1, 2))
                yield {"loss": -verdict.mean((1, 2)), "discriminator": fooled}
        yield {"loss": (step.sum(total) / step.count).exp().sum() * step.random.random() * len(step.items)}

    def measure(step):
        yield {"mean": torch.tensor([item.data.mean() for item in step.items])}

    fit(job, phase, settings, network, Pool(files, decode, seed, 2), losses, (Pool(files, decode), measure), critic)
    return torch.cat([weight.detach().flatten() for weight in (*network.parameters(), *critic.parameters())])


def metrics(folder):
    lines = map(json.loads, (folder / "first/metrics.jsonl").read_text().splitlines())
    return [{name: value for name, value in line.items() if name != "items_per_s"} for line in lines]


def test_steps_are_those_of_a_plain_loop_with_two_optimizers(tmp_path, files):
    def build():
        torch.manual_seed(0)
        return nn.Linear(4, 4), nn.Linear(4, 1)

    def losses(step):
        for item in step.items:
            verdict = critic(network(torch.from_numpy(item.data)))
            yield {"loss": 9 * verdict.square().mean(), "discriminator": F.softplus(verdict).mean()}

    (network, critic), expected, pool = build(), build(), Pool(files, decode)
    settings = FitSettings(steps=3, global_batch=2, lr=0.1, warmup_steps=0, decay_fraction=0)
    fit(Job(tmp_path), "first", settings, network, pool, losses, discriminator=critic, discriminator_lr=0.05)

    optimizers = [
        torch.optim.AdamW([{"params": each.weight}, {"params": each.bias, "weight_decay": 0}], lr, (0.9, 0.95))
        for each, lr in zip(expected, (0.1, 0.05), strict=True)
    ]
    for start in (0, 2, 4):
        for each, loss in zip(expected, (lambda x: 9 * x.square(), F.softplus), strict=True):
            verdicts = [expected[1](expected[0](torch.from_numpy(pool[start + place]))) for place in (0, 1)]
            total = sum(loss(verdict).mean() for verdict in verdicts) / 2
            each.weight.grad, each.bias.grad = torch.autograd.grad(total, [each.weight, each.bias])
            nn.utils.clip_grad_norm_(each.parameters(), 1)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close([network.state_dict(), critic.state_dict()], [each.state_dict() for each in expected])


def train_at_two_batch_sizes(world, folder, files):
    sizes = (5, 2)  # On three ranks: uneven shares, and a rank with no item.
    return [train(world, folder / str(n), files, SETTINGS.model_copy(update={"global_batch": n})) for n in sizes]


def test_three_ranks_give_one_rank_s_weights_and_metrics(tmp_path, files):
    alone = train_at_two_batch_sizes(World(), tmp_path / "one", files)
    ranks = run_ranks(3, train_at_two_batch_sizes, tmp_path / "three", files)
    torch.testing.assert_close(ranks[0], alone)
    torch.testing.assert_close(ranks[1:], ranks[:1] * 2, rtol=0, atol=0)
    for size in ("5", "2"):
        torch.testing.assert_close(
            metrics(tmp_path / "three" / size), metrics(tmp_path / "one" / size), rtol=1e-5, atol=1e-6
        )


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("fail_at", [2, 4, 6])
def test_resuming_is_exact(tmp_path, files, fail_at, precision):
    whole = train(World(), tmp_path / "whole", files, precision=precision)
    with pytest.raises(KeyboardInterrupt):
        train(World(), tmp_path / "cut", files, fail_at=fail_at, precision=precision)
    assert torch.equal(
        train(World(), tmp_path / "cut", files, fail_at=None if fail_at == 2 else 2, precision=precision), whole
    )
    assert metrics(tmp_path / "cut") == metrics(tmp_path / "whole")


def test_a_loading_thread_that_leaves_autocast_changes_no_step(tmp_path, files):
    def fitted(name, meanwhile):
        torch.manual_seed(0)
        network = nn.Linear(4, 4)

        def losses(step):
            for item in step.items:
                yield {"loss": network(torch.from_numpy(item.data)).square().mean()}
                with ThreadPoolExecutor(1) as thread:
                    thread.submit(meanwhile).result()

        fit(Job(tmp_path / name, precision="bf16"), "first", SETTINGS, network, Pool(files, decode), losses)
        return network.state_dict()

    disturbed = fitted("disturbed", torch.autocast("cpu", enabled=False)(lambda: None))
    torch.testing.assert_close(disturbed, fitted("calm", lambda: None), rtol=0, atol=0)


def test_finished_phase_is_loaded_and_another_phase_trains(tmp_path, files):
    first = train(World(), tmp_path, files)
    assert torch.equal(
        train(World(), tmp_path, files, SETTINGS.model_copy(update={"valid_every": 1}), fail_at=1), first
    )
    assert not torch.equal(train(World(), tmp_path, files, phase="second"), first)


def test_validation_is_the_mean_over_plain_items(tmp_path, files):
    train(World(), tmp_path, files)
    validated = {line["step"]: line["valid/mean"] for line in metrics(tmp_path) if "valid/mean" in line}
    assert validated == pytest.approx(dict.fromkeys((3, 6), np.mean([np.load(file.path).mean() for file, _ in files])))


def test_changes_are_refused_by_name_and_nothing_is_lost(tmp_path, files):
    train(World(), tmp_path, files)
    before = metrics(tmp_path)
    with pytest.raises(UserError, match=r"lr=0.01, not 0.5"):
        train(World(), tmp_path, files, SETTINGS.model_copy(update={"lr": 0.5}))
    with pytest.raises(UserError, match=r"run.seed=0, not 1"):
        train(World(), tmp_path, files, seed=1)
    np.save(files[3][0].path, np.zeros((3, 4)))
    with pytest.raises(UserError, match="other training data"):
        train(World(), tmp_path, files)
    assert metrics(tmp_path) == before


def flip_last_byte(file):
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def test_damaged_checkpoint_is_set_aside_and_the_one_before_is_used(tmp_path, files, caplog):
    whole = train(World(), tmp_path, files)
    earlier, newest = sorted((tmp_path / "first").glob("*.checkpoint"))
    flip_last_byte(newest)
    assert torch.equal(train(World(), tmp_path, files, fail_at=4), whole)
    assert f"{newest} is damaged" in caplog.text
    assert newest.with_name(f"damaged-{newest.name}").exists()
    for file in (earlier, newest):
        flip_last_byte(file)
    with pytest.raises(UserError, match=f"{earlier} fails its checksum"):
        train(World(), tmp_path, files)


def test_step_that_is_not_finite_moves_neither_weights_nor_buffers(tmp_path, files):
    def fitted(name, steps, bad_step):
        torch.manual_seed(0)
        network = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))

        def losses(step):
            rows = torch.eye(4) * (torch.nan if step.number == bad_step else 1)
            yield {"loss": network(rows)[0].sum()}

        settings = FitSettings(steps=steps, global_batch=1, warmup_steps=0, decay_fraction=0)
        fit(Job(tmp_path / name), "first", settings, network, Pool(files, decode), losses)
        return network.state_dict()

    torch.testing.assert_close(fitted("hit", 3, bad_step=2), fitted("spared", 2, None), rtol=0, atol=0)
    assert metrics(tmp_path / "hit")[1] == {"step": 2, "skipped": 1}


def test_second_job_and_empty_data_are_refused(tmp_path, files):
    with hold(tmp_path / "first"), pytest.raises(UserError, match="another job"):
        train(World(), tmp_path, files)
    with pytest.raises(UserError, match="holds no files"):
        train(World(), tmp_path, [])


def test_divergence_is_an_error_and_is_not_saved(tmp_path, files):
    np.save(files[0][0].path, np.full((2, 4), np.nan))
    with pytest.raises(UserError, match=r"diverged at step 1\. Step 5 is past train.max_skipped=4: its loss is nan"):
        train(World(), tmp_path, files, SETTINGS.model_copy(update={"global_batch": 7, "checkpoint_every": 5}))
    assert not list(tmp_path.rglob("*.checkpoint"))


def fail_to_read_on_rank_one(world, folder, files):
    def read(*arguments):
        if world.rank == 1:
            raise UserError("the disk is gone.")
        return decode(*arguments)

    with pytest.raises(UserError) as caught:
        fit(Job(folder, world), "first", SETTINGS, nn.Linear(4, 4), Pool(files, read), None)
    return str(caught.value)


def test_one_rank_s_error_stops_all(tmp_path, files):
    messages = run_ranks(2, fail_to_read_on_rank_one, tmp_path, files)
    assert all(message.startswith("on rank 1, the disk is gone.") for message in messages)


def test_running_out_of_memory_names_the_remedy(tmp_path, files):
    def losses(step):
        raise torch.OutOfMemoryError

    with pytest.raises(UserError, match="Lower its global_batch"):
        fit(Job(tmp_path), "first", SETTINGS, nn.Linear(4, 4), Pool(files, decode), losses)


def train_on_damage(world, folder, files, max_damaged):
    """Every step is an epoch, so it meets the damaged file once."""
    settings, network = SETTINGS.model_copy(update={"global_batch": 7}), nn.Linear(4, 1)

    def read(file, *others):
        if file == files[0][0]:
            raise DamagedRecordError("it is cut short.")
        return decode(file, *others)

    def losses(step):
        yield {"loss": network(step.stack(item.data[0] for item in step.items))}

    try:
        fit(Job(folder, world, max_damaged=max_damaged), "first", settings, network, Pool(files, read), losses)
    except UserError as error:
        return str(error)


def test_past_the_share_of_damage_any_number_of_ranks_saves_and_stops_at_the_same_step(tmp_path, files):
    alone = train_on_damage(World(), tmp_path / "alone", files, 0.0035)
    assert "4 of 28 records (14.29%) are damaged, which is more than data.max_damaged=0.0035" in alone
    assert run_ranks(3, train_on_damage, tmp_path, files, 0.0035) == [alone] * 3
    assert max((tmp_path / "first").glob("step-*")).name == "step-000000003.checkpoint"
    assert train_on_damage(World(), tmp_path, files, 0.0035) == alone
    assert train_on_damage(World(), tmp_path, files, 0.01) is None
    lines = (tmp_path / "first/metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["damaged_records"] for line in lines] == [1, 2, 3, 4, 5, 6]
