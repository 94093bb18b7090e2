from pathlib import Path

import pytest

from speedtrap.core.scripts import name_of, script_entry


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("python tools/train.py --config=a.py", "train"),
        ("python -m torch.distributed.run -m shop.train", "shop.train"),
        ("bash ./run.sh", "run"),
        ("lightning fit", "lightning"),
    ],
)
def test_a_commands_name(command, name):
    assert name_of(command.split()) == name


def test_a_word_that_only_sounds_like_a_secret_is_kept():
    command = ["python", "a.py", "--eos-token", "<|endoftext|>", "--token-file", "/run/keys/hub"]
    assert script_entry("a", command, Path.cwd()).command == command


def test_a_command_is_planned_once_for_each_config_under_the_name_that_the_settings_give_it(cli):
    (cli.folder / "speedtrap.toml").write_text('[scripts.main]\ncommand = "python a.py --max-new-tokens 100000000"')
    options = ("--device", "cpu", "--config", "eager", "--config", "default", "--dry-run")
    said = cli("run", *options, "--", "python3", "a.py", "--max-new-tokens", "100000000").stdout
    assert said.count("scripts  main") == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--", "give a command"),
        ("-- python a.py --api-key 0123456789abcdef", "holds a secret"),
        ("-- python a.py --hub=https://me:0123456789@example.invalid", "holds a secret"),
        ("-- python a.py -t hf_" + "a" * 30, "holds a secret"),
        ("--dtype amp -- python a.py", "its own dtype"),
        ("-- A=1 python a.py", "set variables before"),
        ("scripts", "name no script"),
    ],
)
def test_what_is_refused(cli, arguments, message):
    error = cli("run", "--device", "cpu", "--dry-run", *arguments.split(), code=2).stderr
    assert message in error and "0123456789" not in error
