from dataclasses import is_dataclass
from functools import partial

import gin
import pytest

from simple_rl import UsageError
from simple_rl.config import parsing
from simple_rl.run.settings import resolve


def resolved(*sources, bindings=()):
    return resolve(parsing.read(sources, bindings))


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def comparable(value):
    """A closure or a partial equals only itself. A schedule is told by a value from its ramp."""
    if is_dataclass(value):
        return type(value), {name: comparable(x) for name, x in vars(value).items()}
    if isinstance(value, partial):
        return value.func, value.keywords
    return float(value(999)) if getattr(value, "__name__", "") == "schedule" else value


@pytest.mark.parametrize("preset", parsing.presets())
def test_a_preset_printed_whole_gives_itself_again(preset, tmp_path):
    first = resolved(preset)
    second = resolved(write(tmp_path / "whole.gin", first.text))
    assert (comparable(second.settings), second.text) == (comparable(first.settings), first.text)


def test_a_config_that_includes_nothing_gets_the_general_preset():
    assert resolved().text == resolved("base").text


def test_later_files_win_and_bindings_win_over_all(tmp_path):
    first = write(tmp_path / "1.gin", "SimPLe.seed = 1\nSimPLe.n_epochs = 1\nEval.episodes = 1")
    second = write(tmp_path / "2.gin", "SimPLe.seed = 2\nSimPLe.n_epochs = 2")
    settings = resolved(first, second, bindings=["SimPLe.seed=3"]).settings
    assert (settings.eval.episodes, settings.n_epochs, settings.seed) == (1, 2, 3)


def test_one_config_leaves_nothing_behind_for_the_next():
    resolved(bindings=["SimPLe.seed=3"])
    assert resolved().settings.seed == 0
    assert gin.config_str() == ""


def test_a_file_saved_on_windows_gives_the_same_run(tmp_path):
    text = "include 'cartpole.gin'\n# é\nrate = 1e-2\npolicy/Optimizer.learning_rate = %rate\n"
    windows = b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode()
    clean = resolved(write(tmp_path / "clean.gin", text))
    assert resolved(write(tmp_path / "Mes modèles" / "cartpole.gin", windows)).text == clean.text
    assert clean.settings.learner.optimizer.learning_rate == 0.01


def test_include_looks_beside_the_file_before_the_presets(tmp_path):
    write(tmp_path / "pendulum.gin", "Env.id = 'Mine-v0'")
    assert (
        resolved(write(tmp_path / "a.gin", "include 'pendulum.gin'")).settings.env.id == "Mine-v0"
    )


def test_the_order_of_a_dict_is_kept():
    line = "Env.kwargs = {'z': {'y': 1, 'a': 2}, 'b': 3}"
    assert line in resolved(bindings=[line]).text


def test_any_optax_optimiser_and_schedule():
    bindings = [
        "world_model/Optimizer.optimizer = @optax.sgd",
        "world_model/Optimizer.learning_rate = @optax.warmup_constant_schedule()",
        "world_model/optax.sgd.momentum = 0.5",
        "optax.warmup_constant_schedule:\n init_value = 0.0\n peak_value = 1.0\n warmup_steps = 4",
    ]
    optimizer = resolved(bindings=bindings).settings.trainer.optimizer
    assert optimizer.learning_rate(1) == 0.25
    assert optimizer.optimizer.keywords == {"momentum": 0.5}


def test_a_function_registered_with_gin_takes_its_bindings():
    @gin.configurable
    def scaled_reward(observation, action, following, scale=1):
        return scale * action

    bindings = ["SimPLe.reward_fn = @scaled_reward", "scaled_reward.scale = 3"]
    assert resolved(bindings=bindings).settings.reward_fn(0, 2, 0) == 6
    with pytest.raises(UsageError, match="nothing refers to @scaled_reward"):
        resolved(bindings=bindings[1:])


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("SimPLe.n_epoch = 3", "did you mean n_epochs?"),
        ("Simple.n_epochs = 3", "did you mean SimPLe?"),
        ("PPO.learning_rate = 0.1", "did you mean Optimizer.learning_rate?"),
        ("SimPLe.learner = @DQM()", "did you mean DQN?"),
        ("world_modle/Trainer.steps = 3", "did you mean world_model?"),
        ("policy/Trainer.steps = 3", "did you mean world_model/Trainer.steps?"),
        ("Optimizer.learning_rate = 1", "a preset overrides Optimizer.learning_rate; did you mean"),
        ("SimPLe.learner = DQN", "SimPLe.learner = @DQN()"),
        ("Env.kwargs = {'mode': human}", "write 'human', not human"),
        ("Trainer.steps = 3", "did you mean world_model/Trainer.steps?"),
        ("rate = 1; PPO.clip = %rat", "Expected newline"),
        ("PPO.clip = %rat\nrate = 1", "%rat is not defined; did you mean rate?"),
        ("n_epochs = 3", "nothing uses the macro n_epochs"),
        ("PPO.clip = %a\na = %a", "refers to itself"),
        ("SimPLe.n_epochs = '3'", "should be of the type int, not '3'"),
        ("SimPLe.n_epochs = 2.5", "should be a valid integer"),
        ("SimPLe.n_epochs = True", "should be of the type int"),
        ("PPO.discount = 1.5", "less than or equal to 1, not 1.5"),
        ("PPO.clip = 1e999", "a finite number"),
        ("Eval.other_temperatures = [1, -1]", "greater than or equal to 0, not [1, -1]"),
        ("DQN.td_loss = 'l1'\nSimPLe.learner = @DQN()", "'huber' or 'squared'"),
        ("SimPLe.learner = @PPO", "instance of Algorithm, written @Name()"),
        ("Env.repeatable = true", "write True, not true: Env.repeatable = True"),
        ("Env.id = CartPole-v1", "text needs quotes: Env.id = 'CartPole-v1'"),
        ("Env.id = \u2018CartPole-v1\u2019", "quotes must be straight"),
        ("PPO.trace_decay = 0.9", "did you mean gae_lambda?"),
        ("SAC.horizon = 2", "nothing refers to @SAC; the preset general has it"),
        ("Limits.rate = {0: 'fast'}", "should be a valid number"),
        ("include 'pendulun.gin'", "did you mean pendulum.gin?"),
        ("include 'mine.gin'", "cycle: mine.gin -> mine.gin"),
        ("import no_such_module", "cannot import no_such_module"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_line(tmp_path, line, expected):
    path = write(tmp_path / "mine.gin", f"include 'cartpole.gin'\n{line}\n")
    with pytest.raises(UsageError) as raised:
        resolved(path)
    assert str(raised.value).startswith(f"{path}:2: ")
    assert expected in str(raised.value)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("#" * 1_000_001, "limit is 1,000,000"),
        ("PPO.clip = " + "[" * 150 + "]" * 150, "32 levels"),
        ("PPO.clip = [1,", "not closed"),
        (
            "Env.kwargs = %m0\nm30 = 1\n"
            + "".join(f"m{n} = [%m{n + 1}, %m{n + 1}]\n" for n in range(30)),
            "limits",
        ),
        ("SimPLe.seed = 1".encode("utf-16"), "save it as UTF-8"),
    ],
    ids=["size", "depth", "bracket", "macros", "encoding"],
)
def test_what_cannot_be_read_is_refused(tmp_path, text, expected):
    with pytest.raises(UsageError, match=expected):
        resolved(write(tmp_path / "bad.gin", text))


def test_includes_have_a_depth_limit(tmp_path):
    for n in range(40):
        write(tmp_path / f"{n}.gin", f"include '{n + 1}.gin'")
    with pytest.raises(UsageError, match="limit of 32"):
        resolved(tmp_path / "0.gin")


@gin.configurable
def global_reward(before, action, after, scale=1):
    return scale


def test_a_global_binding_is_not_read(caplog):
    def reward(*lines):
        table = parsing.read([], ["SimPLe.reward_fn=@global_reward", *lines])
        return resolve(table).settings.reward_fn(0, 0, 0)

    gin.bind_parameter("global_reward.scale", 7)
    try:
        assert (reward(), reward("global_reward.scale=3")) == (1, 3)
        assert global_reward(0, 0, 0) == 7
    finally:
        gin.clear_config()
    assert caplog.text.count("global binding of global_reward.scale is not read") == 1


def test_a_module_that_was_not_imported():
    with pytest.raises(UsageError, match="needs the line `import mine`"):
        resolve(parsing.read([], ["SimPLe.reward_fn=@mine.reward"]))
