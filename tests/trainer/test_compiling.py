import dataclasses
import functools

import pytest

from simple_rl.agents.ppo import PPO, clipped_loss
from simple_rl.trainer.compiling import Foreign, compiled, fingerprint
from simple_rl.trainer.tasks import Optimizer


def test_equal_settings_share_a_function_and_others_never_do():
    def loss(ratio):
        return compiled("loss", clipped_loss, ratio, 1.0)

    assert loss(2.0) is loss(2.0) is not loss(1.1)
    assert [loss(2.0)(0.5), loss(1.1)(0.5)] == pytest.approx([-1.5, -1.1])


def test_every_field_counts_at_any_depth():
    plain = PPO()
    others = [PPO(Optimizer(1e-3)), PPO(Optimizer(max_gradient_norm=None)), PPO(passes=2.0)]
    others += [dataclasses.replace(plain, **{x.name: 7}) for x in dataclasses.fields(plain)]
    assert len({fingerprint(each) for each in [plain, PPO(), *others]}) == 1 + len(others)


def test_the_code_of_others_is_traced_anew():
    factor = [2]

    def scaled(x):
        return factor[0] * x

    assert compiled("scaled", scaled)(1) == 2
    factor[0] = 3
    assert compiled("scaled", scaled)(1) == 3

    class Mine(PPO):
        pass

    for value in (Mine(), PPO(Optimizer(lambda step: 0.1)), functools.partial(clipped_loss, [1])):
        with pytest.raises(Foreign):
            fingerprint(value)
