"""Each of a server's models gets its own flags, from the command line and the config file."""

import click
import pytest

from ropeway.cli.flags.models import models_of
from ropeway.cli.flags.settings import DEFAULT_MODEL, settings_from
from ropeway.cli.main import main
from ropeway.worker.settings import WorkerSettings

TWO = "[[models]]\nmodel = 'a'\n[[models]]\nmodel = 'b'\n"


@pytest.fixture
def models(tmp_path):
    def models(command, *arguments, toml=None):
        if toml is not None:
            (tmp_path / "ropeway.toml").write_text(toml)
            arguments = [*arguments, f"--config={tmp_path / 'ropeway.toml'}"]
        return models_of(main.commands[command].make_context(command, list(arguments)))

    return models


def test_models_come_from_the_arguments_the_environment_or_the_file(models, monkeypatch):
    def names(*arguments, **options):
        return [each.model for each in models("serve", *arguments, **options)]

    assert names() == [DEFAULT_MODEL]
    assert names("a", "--exact", "b") == names(toml="model = ['a', 'b']") == names(toml=TWO) == ["a", "b"]
    assert names(toml="model = 'my folder'") == ["my folder"]
    monkeypatch.setenv("ROPEWAY_MODEL", "my other folder")
    assert names() == ["my other folder"]
    with pytest.raises(click.ClickException, match=r"ROPEWAY_MODEL and the \[\[models\]\] tables"):
        names(toml=TWO)


def test_a_table_outranks_the_flags_outside_it(models):
    own = "max_num_seqs = 2\nprefix-cache = true\nQuantize = 'INT8'\nlora = 'x=y'\nserved-model-name = ['c', 'd']"

    first, second = models("serve", "--max-num-seqs=7", toml=f"no-prefix-cache = true\nexact = true\n{TWO}{own}")

    assert (first.names, second.names) == (("a",), ("c", "d"))
    assert settings_from(WorkerSettings, first.values) == WorkerSettings(max_num_seqs=7, prefix_cache=False, exact=True)
    assert settings_from(WorkerSettings, second.values) == WorkerSettings(
        max_num_seqs=2, quantize="int8", lora=("x=y",), exact=True
    )


def test_one_model_may_be_served_twice_under_two_names(models):
    toml = "[[models]]\nmodel = 'a'\n[[models]]\nmodel = 'a'\nserved-model-name = 'small'\nworker-address = 'h:2'"

    served = models("router", "--worker-address=a=h:1", toml=toml)

    assert [(each.names, each.values["worker_address"]) for each in served] == [
        (("a",), ("h:1",)),
        (("small",), ("h:2",)),
    ]


def test_a_workers_address_says_whose_it_is(models):
    def addresses(*names, given):
        served = models("router", *names, *(f"--worker-address={each}" for each in given))
        return [each.values["worker_address"] for each in served]

    assert addresses("Org/A", "x=b", given=["x=b=H:1", "Org/A=h:2", "x=b=ipc:///tmp/C=d"]) == [
        ("h:2",),
        ("h:1", "ipc:///tmp/C=d"),
    ]
    assert addresses("a", given=["h:1", "a=h:2", "ipc:///tmp/c=d"]) == [("h:1", "h:2", "ipc:///tmp/c=d")]


@pytest.mark.parametrize(
    ("arguments", "toml", "message"),
    [
        ("serve", TWO + "port = 1", "table 2: port is for the whole server, so write it above the first table"),
        ("serve", TWO + "usage-log = false", "usage-log is for the whole server"),
        ("serve", TWO + "router-processes = 2", "router-processes is for the whole server"),
        ("serve", TWO + "worker = 2", "table 2: 'worker' is not a setting of serve; did you mean workers"),
        ("serve", TWO + "workers = 0", "table 2: workers: 0 is not in the range"),
        ("router", TWO + "quantize = 'int8'", "table 2: 'quantize' is not a setting of router"),
        ("serve", TWO + "[[models]]\nworkers = 1", "table 3: it needs one model"),
        ("serve", "[[models]]\nmodel = ['a', 'b']", "table 1: it needs one model"),
        ("serve", "[[model]]\nmodel = 'a'", r"write 'model' as a \[\[models\]\] table"),
        ("serve", "[models.a]\nworkers = 1", r"write 'models' as a \[\[models\]\] table"),
        ("serve", "models = ['a', 'b']", r"write 'models' as a \[\[models\]\] table"),
        ("serve", "model = 'c'\n" + TWO, "give that model a table too"),
        ("serve c", TWO, "MODEL and the .* keep one"),
        ("worker a", TWO, "'models' is not a setting of worker"),
        ("serve a a", None, "two models have the name a"),
        ("serve", TWO + "served-model-name = ['c', 'a']", "two models have the name a"),
        ("serve", TWO + "lora = 'a=x'", "--lora has the name a, which means another model"),
        ("serve a --served-model-name b c", None, "--served-model-name is for one model, but there are 2: a, c"),
        ("serve a b --lora=x=y", None, "--lora is for one model"),
        ("serve a b --draft-model=c", None, "--draft-model is for one model"),
        ("router", "revision = 'v2'\n" + TWO, "--revision is for one model"),
        ("router a", None, "a has no worker. Give --worker-address HOST:PORT"),
        ("router a b --worker-address=a=h:1", None, "b has no worker. Give --worker-address b=HOST:PORT"),
        ("router a b --worker-address=h:1", None, "must say whose worker it is, as MODEL=h:1. MODEL may be a or b"),
        ("router a b --worker-address=c=h:1", None, "must say whose worker it is"),
        ("router a b --worker-address=a=h:1 --worker-address=b=h:1", None, "h:1 for both a and b"),
        ("router a --worker-address=a=h", None, "not of the form HOST:PORT"),
    ],
)
def test_flags_that_leave_a_model_unclear_are_refused_with_the_cause(models, arguments, toml, message):
    with pytest.raises(click.ClickException, match=message):
        models(*arguments.split(), toml=toml)
