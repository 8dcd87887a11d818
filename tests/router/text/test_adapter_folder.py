"""How the files that are saved with an adapter combine with its model's, and how a router keeps them."""

import asyncio
import json
import shutil

import pytest
from checkpoints import EOS, TEMPLATE, edit_json, save_byte_tokenizer, smol_folder
from transformers import AutoTokenizer

from ropeway.protos import inference_pb2 as api
from ropeway.protos import link_pb2
from ropeway.protos.adapter_text import TEXT_FILES
from ropeway.protos.errors import StartupError
from ropeway.router.api.adapter_texts import AdapterTexts
from ropeway.router.auth.tenants import Tenants
from ropeway.router.scheduling.dispatcher import Dispatcher
from ropeway.router.scheduling.quotas import Quotas
from ropeway.router.settings import RouterSettings
from ropeway.router.text.adapter_folder import AdapterFolders
from ropeway.router.text.model_folder import read_model_folder
from ropeway.router.text.prompt import Prompts

MESSAGES = [{"role": "user", "content": "Tea <sep> at 10:30, José?"}]


@pytest.fixture
def base(tmp_path):
    (tmp_path / "base").mkdir()
    save_byte_tokenizer(tmp_path / "base")
    edit_json(tmp_path / "base" / "config.json", vocab_size=258)
    edit_json(tmp_path / "base" / "generation_config.json", temperature=0.5)
    return tmp_path / "base"


def files_in(folder):
    return {name: (folder / name).read_bytes() for name in TEXT_FILES if (folder / name).exists()}


def read(base, files, rows=258, base_rows=258, chat_template=None):
    model = read_model_folder(base, chat_template=chat_template)
    return AdapterFolders(base, model, chat_template is not None).read(files, rows, base_rows)


def assert_prompts_match(model, tokenizer):
    request = api.TokenizeRequest(chat={"messages": MESSAGES})
    expected = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert Prompts(model).encode(request, 1000) == expected


@pytest.mark.parametrize("form", ["unchanged", "a padding token", "grown", "grown, with no tokenizer.json"])
def test_a_real_models_tokenizer_as_trainers_save_it_gives_the_prompts_of_transformers(tmp_path, form):
    tokenizer = AutoTokenizer.from_pretrained(smol_folder())
    rows = base_rows = len(tokenizer)
    if form == "a padding token":  # The model has no row for it, and needs none.
        tokenizer.add_special_tokens({"pad_token": "[PAD]"})
        tokenizer(["a", "b c"], padding=True, truncation=True, max_length=2)  # The file keeps these settings.
    if form.startswith("grown"):
        tokenizer.add_tokens(["<sep>"])
        tokenizer.add_special_tokens({"eos_token": "<|done|>"})
        tokenizer.chat_template = "{{ messages[0].content }}{{ eos_token }}"
        rows = len(tokenizer)
    tokenizer.save_pretrained(tmp_path)
    if "no tokenizer.json" in form:  # A slow tokenizer lists its added tokens in a file of their own.
        (tmp_path / "tokenizer.json").unlink()
        edit_json(tmp_path / "added_tokens.json", **{"<sep>": base_rows, "<|done|>": base_rows + 1})

    model = read(smol_folder(), files_in(tmp_path), rows, base_rows)

    assert_prompts_match(model, tokenizer)
    assert model.eos_ids == {2, tokenizer.eos_token_id}


def test_what_an_adapter_leaves_out_is_the_models_and_so_are_the_sampling_defaults(base):
    plain = read_model_folder(base)

    only_template = read(base, {"chat_template.jinja": b"{{ eos_token }}"})
    only_tools = read(base, {"additional_chat_templates/tool_use.jinja": b"tools"})
    only_end = read(base, {"generation_config.json": b'{"eos_token_id": [10], "temperature": 2}'})
    only_role = read(base, {"tokenizer_config.json": b'{"eos_token": "<s>"}'})

    assert (only_template.chat_template, only_template.special_tokens) == ("{{ eos_token }}", plain.special_tokens)
    assert (only_tools.chat_template, only_tools.tool_template) == (TEMPLATE, "tools")
    assert (only_end.eos_ids, only_end.sampling_defaults) == ({EOS, 10}, {"temperature": 0.5})
    assert (only_role.chat_template, only_role.special_tokens) == (TEMPLATE, {"bos_token": "<s>", "eos_token": "<s>"})


def test_the_flag_replaces_a_copy_of_the_models_template_but_not_an_adapters_own(base, tmp_path):
    (tmp_path / "flag").write_text("mended")
    AutoTokenizer.from_pretrained(base).save_pretrained(tmp_path / "adapter")

    assert read(base, files_in(tmp_path / "adapter"), chat_template=tmp_path / "flag").chat_template == "mended"
    assert read(base, {"chat_template.jinja": b"own"}, chat_template=tmp_path / "flag").chat_template == "own"


def test_added_rows_with_no_tokenizer_are_refused_unless_they_are_padding(base):
    assert read(base, {}, rows=320).vocab_size == 258
    for rows in (260, 1024):
        with pytest.raises(
            StartupError, match=f"have {rows} tokens, but the tokenizer has only 258. Save the tokenizer"
        ):
            read(base, {}, rows=rows)


def test_a_damaged_file_is_named_and_no_other_name_is_written(base, tmp_path):
    with pytest.raises(StartupError, match=r"^cannot read its tokenizer\.json"):
        read(base, {"tokenizer.json": b"{}", str(tmp_path / "stray"): b""})

    assert not (tmp_path / "stray").exists()


class TextLink:
    """A worker that has only adapters' texts, each named by its digest. It answers while `answers` is set."""

    def __init__(self, fleet, address, texts):
        self.fleet, self.address, self.texts, self.answers, self.asked = fleet, address, texts, True, []
        welcome = {"protocol": link_pb2.PROTOCOL_VERSION, "instance": address, "vocab_size": 258}
        fleet.joined(self, link_pb2.Welcome(**welcome, adapters=self.listing()))

    def listing(self):
        same = {name: name for name in self.texts}
        return {"digests": same, "texts": same}

    def send(self, message):
        self.asked.append(digest := message.send_text)
        if self.answers:
            frame = link_pb2.Iteration(text={"digest": digest, "files": self.texts[digest], "vocab_size": 258})
            asyncio.get_running_loop().call_soon(self.fleet.iterated, self, frame)


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


def following(base, scenario):
    async def run():
        fleet = Dispatcher(RouterSettings(), Quotas(Tenants()), "").fleet
        texts = AdapterTexts(base, read_model_folder(base), RouterSettings(), fleet)
        task = asyncio.create_task(texts.follow())
        await scenario(fleet, texts)
        assert not task.done()

    asyncio.run(run())


def test_a_text_is_fetched_from_another_worker_if_the_first_is_lost(base):
    async def scenario(fleet, texts):
        silent, other = (TextLink(fleet, name, {"a": {"chat_template.jinja": b"own"}}) for name in "12")
        silent.answers = False
        fleet.list_only({silent, other})
        await until(lambda: silent.asked)
        fleet.left(silent)
        await until(lambda: texts.of("a"))
        assert (texts.of("a").model.chat_template, other.asked) == ("own", ["a"])

    following(base, scenario)


def test_texts_of_one_meaning_are_kept_once_and_the_number_of_others_is_limited(base, tmp_path, monkeypatch):
    monkeypatch.setattr("ropeway.router.api.adapter_texts.MAX_TEXTS", 2)
    copy = files_in(shutil.copytree(base, tmp_path / "copy"))
    copy["tokenizer.json"] = json.dumps(json.loads(copy["tokenizer.json"])).encode()
    listed = {
        "copy": copy,
        **{name: copy | {"chat_template.jinja": name[0].encode()} for name in ("a", "a2", "b", "c")},
    }

    async def scenario(fleet, texts):
        link = TextLink(fleet, "1", listed)
        fleet.list_only({link})
        await until(lambda: all(texts.of(name) or texts.refusal(name) for name in listed))
        [refused] = {name[0] for name in listed if texts.refusal(name)}
        assert "already have 2 distinct" in texts.refusal(refused)
        assert texts.of("copy") is texts.base
        assert texts.of("a") is texts.of("a2")
        assert {texts.of(name).model.tokenizer for name in listed if texts.of(name)} == {texts.base.model.tokenizer}

        del listed["c" if refused == "b" else "b"]
        fleet.iterated(link, link_pb2.Iteration(adapters=link.listing()))
        await until(lambda: texts.of(refused))

    following(base, scenario)
