import pytest

from megatron_ernie.training.settings import BalanceSettings
from megatron_ernie.training.step.balance import LossBalance
from tests.support.documents import media_batch, media_config
from tests.support.training import make_trainer


def test_each_weight_is_the_mean_running_loss_over_its_own_within_the_bound():
    balance = LossBalance(BalanceSettings(decay=0.5, bound=4))
    balance.update({"text": 6.0})
    assert (balance.weight("text"), balance.weight("image")) == (1, 1)
    balance.update({"text": 4.0, "image": 0.75, "audio": 0.25})
    assert [balance.weight(name) for name in ("text", "image", "audio")] == pytest.approx([2 / 5, 2 / 0.75, 4])


def test_a_step_weights_each_modalitys_gradient_by_the_earlier_steps_losses():
    config = media_config(
        {"mtp_depth": 0}, optimizer={"lr": 1e-12, "clip": None}, balance={"bound": 100}, train={"bias_speed": 0}
    )
    trainer, batch = make_trainer(config), media_batch(config, 0)
    heads = {"text": trainer.model.norm.gain, "audio": trainer.model.code_heads["1"].weight}
    first = trainer.step(batch, 1)
    plain = {name: weight.grad.norm().item() for name, weight in heads.items()}
    trainer.step(batch, 2)
    for name, weight in heads.items():
        assert weight.grad.norm().item() / plain[name] == pytest.approx(first["loss"] / 4 / first[f"loss/{name}"], 1e-4)
