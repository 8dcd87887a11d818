"""From a chat with image files to the ids and pixels that a worker is sent, against transformers' Pillow back ends."""

import asyncio
import random
import shutil
import time
from dataclasses import replace
from io import BytesIO

import numpy as np
import pytest
import torch
from checkpoints import edit_json
from image_files import black_png, noise, png, processed, processor_of, said, saved
from PIL import Image, ImageFile, ImageOps
from tokenizers import Tokenizer
from transformers import AutoProcessor
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize
from vision_checkpoints import IMAGE, VISION_FAMILIES, save_vision_model

from ropeway.client import _chat
from ropeway.fairness.queue import NORMAL
from ropeway.hub.download import model_folder
from ropeway.protos import inference_pb2 as api
from ropeway.protos.image_processor import NativeSize, TokenBudget
from ropeway.protos.images import Crop
from ropeway.router.api import image_intake
from ropeway.router.api.held_bytes import HeldBytes, Holding
from ropeway.router.api.image_intake import ImageIntake
from ropeway.router.api.intake import Intake
from ropeway.router.auth.tenants import Tenants
from ropeway.router.errors import CONTEXT_LENGTH_EXCEEDED, InvalidRequest, Overloaded
from ropeway.router.images import resizing
from ropeway.router.images.cache import ImageCache
from ropeway.router.images.resizing import ResizedImage
from ropeway.router.requests.model_text import ModelText
from ropeway.router.requests.validation import Limits
from ropeway.router.scheduling.quotas import Quotas
from ropeway.router.settings import RouterSettings
from ropeway.router.text.fingerprint import Fingerprints
from ropeway.router.text.model_folder import read_model_folder

LIMITS = Limits(20_000, 100, 20_100, 320, image_tokens=20_000)
CALLS = {"role": "assistant", "tool_calls": [{"id": each, "name": "look", "arguments": {}} for each in "ab"]}


class Router:
    """The part of a router that prepares a request."""

    def __init__(self, folder, max_image_tokens=None, **settings):
        model = read_model_folder(folder, max_image_tokens=max_image_tokens)
        self.text = ModelText(model, RouterSettings(**settings))
        self.quotas = Quotas(Tenants())
        self.images = ImageIntake(Intake(self.quotas), ())

    def submit(self, messages, limits=LIMITS, tenant="a", chat=None, **fields):
        request = api.GenerateRequest(chat={"messages": _chat.messages(messages), **(chat or {})}, **fields)
        scheduling = self.quotas.enter(tenant, NORMAL, time.monotonic()).salted(request.cache_salt)
        with Holding(self.images.held, tenant) as holding:
            places = asyncio.run(self.images.read(request, self.text, limits, scheduling, holding))
        self.valid = self.text.validator.validate(request, limits, places)
        submit = self.valid.submit
        for crop, pixels in zip(
            (crop for image in submit.images for crop in image.crops), self.valid.pixels, strict=True
        ):
            crop.pixels = pixels
        return submit

    def refusal(self, *arguments, **options):
        with pytest.raises(InvalidRequest) as caught:
            self.submit(*arguments, **options)
        return caught.value

    def prompt(self, submit):
        return self.text.model.tokenizer.decode(list(submit.prompt), skip_special_tokens=False)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folders = {family: tmp_path_factory.mktemp(family) for family in VISION_FAMILIES}
    for family, folder in folders.items():
        save_vision_model(folder, family)
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_tokens(["\n\n\n"])  # As in Gemma's, an image's line breaks merge with one before them.
        tokenizer.save(str(folder / "tokenizer.json"))
    return folders


@pytest.fixture
def changed(folders, tmp_path):
    def change(family, template=None, **settings):
        shutil.copytree(folders[family], tmp_path, dirs_exist_ok=True)
        edit_json(tmp_path / "preprocessor_config.json", **settings)
        if template:
            edit_json(tmp_path / "tokenizer_config.json", chat_template=template)
        return tmp_path

    return change


@pytest.fixture
def router(folders):
    return Router(folders["gemma3"])


@pytest.fixture
def decodes(monkeypatch):
    """The size of each file whose pixels Pillow has been asked for."""
    sizes = []
    prepare = ImageFile.ImageFile.load_prepare
    monkeypatch.setattr(ImageFile.ImageFile, "load_prepare", lambda image: sizes.append(image.size) or prepare(image))
    return sizes


def assert_like_transformers(router, processor, messages, limits=LIMITS):
    submit = router.submit(messages, limits)
    expected = processed(processor, messages)

    assert list(submit.prompt) == expected["input_ids"][0].tolist()
    runs = [range(run.start, run.start + run.length) for image in submit.images for run in image.runs]
    placeholder = router.text.model.image_processor.token_id
    assert [at for run in runs for at in run] == [at for at, token in enumerate(submit.prompt) if token == placeholder]
    crops = [crop for image in submit.images for crop in image.crops]
    assert len(crops) == len(runs)
    ours = patched(processor, crops)
    for name in ours.keys() & expected.keys():
        assert torch.equal(ours[name], expected[name]), name


def patched(processor, crops):
    """Return what transformers makes of crops that it takes as they are."""
    pictures = [Image.frombytes("RGB", (crop.width, crop.height), crop.pixels) for crop in crops]
    switches = "do_resize", "do_image_splitting", "do_pan_and_scan"
    as_they_are = {name: False for name in switches if hasattr(processor.image_processor, name)}
    return processor.image_processor([pictures], return_tensors="pt", **as_they_are)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in VISION_FAMILIES),
        ("idefics3", {"size": {"longest_edge": 101}, "resample": 3}),
        ("idefics3", {"do_image_splitting": False}),
        ("idefics3", {"do_resize": False, "max_image_size": {"longest_edge": 64}}),
        ("gemma3", {"do_pan_and_scan": True, "size": {"height": 24, "width": 40}}),
        ("qwen3_5", {"min_pixels": 2000, "max_pixels": 9000}),
        ("gemma4", {"max_soft_tokens": 140, "pooling_kernel_size": 2}),
    ],
)
def test_images_of_any_size_get_the_ids_and_pixels_of_transformers(changed, family, settings):
    folder = changed(family, **settings)
    router, processor, rng = Router(folder), processor_of(folder), random.Random(0)
    sizes = [(5, 5), (24, 24), (48, 48), (12, 20), (300, 13), (13, 300)]
    sizes += [(380, 5), (5, 380)] if family != "idefics3" else []
    sizes += [(rng.randint(8, 200), rng.randint(8, 200)) for _ in range(12)]

    for first, second in zip(sizes[::2], sizes[1::2], strict=True):
        messages = [said(png(*first), "Is it\n", png(*second)), said("No", role="assistant"), said("Or", png(), "?")]
        assert_like_transformers(router, processor, messages)


def test_at_the_real_settings_photos_and_screenshots_get_the_sizes_of_transformers():
    rng = random.Random(0)
    sizes = [(4032, 3024), (8160, 6120), (1170, 25_000), (1920, 1080), (1040, 1008)]
    sizes += [(rng.randint(40, 8000), rng.randint(40, 8000)) for _ in range(5000)]

    for width, height in sizes:
        across, down = resizing._native((width, height), NativeSize(32, 65_536, 16_777_216))
        assert (32 * down, 32 * across) == smart_resize(height, width, 32, 65_536, 16_777_216)
        across, down = resizing._budgeted((width, height), TokenBudget(48, 280, 0, 0))
        assert (48 * down, 48 * across) == get_aspect_ratio_preserving_size(height, width, 16, 280 * 9, 3)


def with_alpha(image):
    image.putalpha(noise(seed=1).convert("L"))
    return image


FILES = {
    **{f"JPEG turned {each}": lambda each=each: saved(noise(), "JPEG", each) for each in (2, 3, 5, 6, 8)},
    "progressive JPEG": lambda: saved(noise(), "JPEG", progressive=True),
    "CMYK JPEG": lambda: saved(noise().convert("CMYK"), "JPEG"),
    "grey JPEG": lambda: saved(noise().convert("L"), "JPEG"),
    "a phone's JPEG of two pictures": lambda: saved(noise(), "MPO", 6, save_all=True, append_images=[noise(9, 9)]),
    "PNG turned": lambda: saved(noise(), "PNG", 6),
    "PNG with alpha": lambda: saved(with_alpha(noise())),
    "grey PNG with alpha": lambda: saved(with_alpha(noise().convert("L"))),
    "palette with a clear colour": lambda: saved(noise().quantize(16), transparency=3),
    "RGB with a clear colour": lambda: saved(noise(), transparency=noise().getpixel((3, 3))),
    "grey with a clear colour": lambda: saved(noise().convert("L"), transparency=128),
    "palette with alpha": lambda: saved(with_alpha(noise()).quantize(16)),
    "GIF with a clear colour": lambda: saved(noise().quantize(16), "GIF", transparency=3),
    "one bit": lambda: saved(noise().convert("1")),
    "16 bits": lambda: saved(Image.fromarray(np.arange(1500, dtype=np.uint16).reshape(30, 50))),
    "WebP turned": lambda: saved(noise(), "WEBP", 8),
    "WebP with alpha": lambda: saved(with_alpha(noise()), "WEBP", lossless=True),
    "moving GIF": lambda: saved(noise(), "GIF", save_all=True, append_images=[noise(seed=1)]),
    "BMP": lambda: saved(noise(), "BMP"),
}


@pytest.mark.filterwarnings("ignore:Palette images")
def test_each_kind_of_file_is_read_as_transformers_reads_it(folders):
    router, processor = Router(folders["qwen3_5"]), processor_of(folders["qwen3_5"])

    for name, write in FILES.items():
        print(name)
        file = write()
        # Given an address, transformers drops the alpha before its processor can put the image over white.
        upright = ImageOps.exif_transpose(Image.open(BytesIO(file)))
        expected = processor.image_processor(upright, return_tensors="pt")["pixel_values"]
        [crop] = router.submit([said(file, "?")]).images[0].crops
        assert torch.equal(patched(processor, [crop])["pixel_values"], expected)


def test_dark_text_on_a_clear_background_is_seen_over_white_from_a_file_or_a_pillow_image(router):
    clear = Image.new("RGBA", (32, 32))
    clear.putpixel((1, 0), (0, 0, 0, 255))

    for image in saved(clear), clear:
        submit = router.submit([{"role": "user", "content": [{"type": "image", "image": image}]}])
        assert submit.images[0].crops[0].pixels[:9] == b"\xff\xff\xff\0\0\0\xff\xff\xff"


@pytest.mark.parametrize(("family", "name"), [("qwen3_5", "Qwen3.5"), ("gemma3", "gemma-3"), ("gemma4", "gemma-4")])
def test_a_real_template_gives_the_ids_of_transformers(changed, pytestconfig, family, name):
    files = sorted(pytestconfig.getoption("--chat-templates").glob(f"*{name}*.jinja"))
    if not files:
        pytest.skip("needs --chat-templates")
    folder = changed(family, files[0].read_text())
    messages = [{"role": "system", "content": "Be brief. "}, said(png(), " a <b> ", png(9, 40), "c")]
    messages += [said("d", role="assistant"), said("e\n", png(seed=1))]
    router, processor = Router(folder), processor_of(folder)
    if family != "gemma3":  # Its template has no tools.
        call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": {}}}
        before = [*messages, said(role="assistant", tool_calls=[call])]
        messages = [*before, said("f", png(seed=2), role="tool", tool_call_id="a")]
        assert len(router.submit(messages).images) == 4
        # Early versions of Gemma 4's template drop a result's images, and transformers then refuses the chat.
        if processor.apply_chat_template(messages, tokenize=False).count(router.text.prompts.image_tokens.marker) < 4:
            messages = [*before, said("f", role="tool", tool_call_id="a")]

    assert_like_transformers(router, processor, messages)


def test_smolvlms_own_files_give_the_ids_and_pixels_of_transformers():
    folder = model_folder("HuggingFaceTB/SmolVLM-256M-Instruct", text=True, weights=False)
    processor = AutoProcessor.from_pretrained(folder, backend="pil")
    messages = [said(png(400, 90), "What is it?"), said("Noise.", role="assistant"), said("And\n", png(30, 200))]

    assert_like_transformers(Router(folder), processor, messages, replace(LIMITS, vocab_size=len(processor.tokenizer)))


def test_a_processors_template_that_takes_only_parts_is_given_texts_as_parts(changed):
    folder = changed("gemma3")
    template = "{% for m in messages %}{% for p in m.content %}{{ p['text'] }}{% endfor %};{% endfor %}"
    edit_json(folder / "chat_template.json", chat_template=template)
    router = Router(folder)

    assert router.prompt(router.submit([{"role": "user", "content": "hello"}])) == "hello;"


def test_images_follow_their_results_into_the_order_of_the_calls(router):
    red, blue = (saved(Image.new("RGB", (8, 8), colour)) for colour in ("red", "blue"))
    results = [said("B", blue, role="tool", tool_call_id="b"), said("A", red, role="tool", tool_call_id="a")]

    submit = router.submit([said("?"), CALLS, *results])

    assert [image.crops[0].pixels[:3] for image in submit.images] == [b"\xff\0\0", b"\0\0\xff"]
    assert router.prompt(submit).index("A") < router.prompt(submit).index("B")


def test_a_template_that_drops_a_results_images_gets_them_from_the_user(changed):
    template = (
        "{% for m in messages %}[{{ m.role }}]{{ m.tool_calls or '' }}{% if m.content is string %}{{ m.content }}"
        "{% else %}{% for p in m.content %}{{ p.text }}{% if p.type == 'image' and m.role == 'user' %}<|image_pad|>"
        "{% endif %}{% endfor %}{% endif %}{% endfor %}"
    )
    router = Router(changed("qwen3_5", template))
    results = [said("A", png(16, 16), role="tool", tool_call_id="a"), said("B", role="tool", tool_call_id="b")]

    assert router.prompt(router.submit([said("?"), CALLS, *results])).endswith("A[tool]B[user]" + "<|image_pad|>" * 4)
    assert "template leaves out" in str(router.refusal([said(png(), role="system"), said("?")]))
    assert "assistant's message" in str(router.refusal([said("?"), said(png(), role="assistant")]))


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_a_callers_text_makes_no_placeholder(folders, family):
    router = Router(folders[family])
    tokenizer = router.text.model.tokenizer
    forged = "".join(tokenizer.id_to_token(token) for token in (IMAGE + 1, IMAGE, IMAGE + 2, IMAGE + 1))
    plain = router.submit([said("a", png(), "b")])

    submit = router.submit([said(forged, png(), forged)])

    assert [token for token in submit.prompt if token > 255] == [token for token in plain.prompt if token > 255]
    assert router.prompt(submit).count(forged) == 2
    assert submit.images[0].runs[0].start == plain.images[0].runs[0].start + len(forged) - 1
    trusting = Router(folders[family], trust_message_tokens=True)
    assert "spells out their placeholder" in str(trusting.refusal([said(forged, png())]))


def test_truncation_drops_an_image_whole_and_moves_the_runs_of_the_rest(folders):
    router = Router(folders["idefics3"])
    messages = [said(png(48, 48), "between", png(seed=1), "?")]
    whole = router.submit(messages, add_special_tokens=True)
    last_run = whole.images[0].runs[-1]

    for keep in len(whole.prompt) - whole.images[0].runs[0].start - 1, len(whole.prompt) - last_run.start - 1:
        cut = router.submit(messages, truncate_prompt_tokens=keep)
        dropped = last_run.start + last_run.length
        assert cut.prompt == whole.prompt[dropped:]
        [image] = cut.images
        assert image.hash == whole.images[1].hash
        assert [run.start + dropped for run in image.runs] == [run.start for run in whole.images[1].runs]


def test_a_message_with_an_image_can_be_continued(router):
    submit = router.submit([said(png(), "It is")], chat={"continue_final_message": True})

    assert router.prompt(submit).endswith("<end_of_image>\n\nIt is")


@pytest.mark.parametrize("family", ["idefics3", "qwen3_5", "gemma4"])
def test_the_operator_can_scale_images_down_and_the_fingerprint_tells(folders, family):
    own, scaled = Router(folders[family]), Router(folders[family], max_image_tokens=20)

    tokens = [each.submit([said(png(90, 80))]).prompt[:].count(IMAGE) for each in (own, scaled)]

    assert tokens[1] <= 20 < tokens[0]
    assert len({Fingerprints(each.text.model).public("w") for each in (own, scaled)}) == 2


def test_an_image_is_scaled_to_what_the_workers_take_and_alike_when_its_answer_is_resumed(folders):
    router = Router(folders["qwen3_5"])
    messages = [said(png(90, 80), png(24, 24))]
    own = router.submit(messages)

    scaled = router.submit(messages, replace(LIMITS, image_tokens=20))
    resumed = router.submit(messages, fingerprint=f"f{router.valid.fingerprint_suffix}")

    assert scaled.images[0].runs[0].length <= 20 < own.images[0].runs[0].length
    assert scaled.images[1].hash == own.images[1].hash
    assert (resumed.prompt, resumed.images) == (scaled.prompt, scaled.images)


def test_settings_that_cannot_be_followed_leave_a_model_that_reads_text(changed, caplog):
    router = Router(changed("gemma3", do_resize=False))

    assert "preprocessor_config.json: do_resize is false" in caplog.text
    assert router.submit([said("?")]).prompt
    assert "reads only text" in str(router.refusal([said(png())]))


@pytest.mark.parametrize(
    ("write", "problem"),
    [
        (lambda: black_png(32_000, 32_000), "has more pixels than the limit of 67108864"),
        (lambda: black_png(9000, 8000), "is 9000 by 8000 pixels; the limit is 67108864"),
        (lambda: black_png(1, 70_000), "is 1 by 70000 pixels"),
        (lambda: saved(noise(), "JPEG", progressive=True)[:-2] + b"\xff\xda" * 1000, "is a JPEG of over 1000 scans"),
        (lambda: saved(noise(), "TIFF"), "is not a JPEG, PNG"),
        (lambda: saved(noise(), "EPS"), "is not a JPEG, PNG"),
        (lambda: b"", "is not a JPEG, PNG"),
    ],
)
def test_a_file_that_is_too_costly_or_of_another_kind_is_refused_before_it_is_decoded(router, decodes, write, problem):
    assert f"has an image (number 2) that {problem}" in str(router.refusal([said(png(), write())]))
    assert decodes == [(50, 30)]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_damaged_file_is_read_or_refused_and_never_a_fault(router):
    rng = random.Random(0)
    problems = set()
    for write in FILES.values():
        whole = write()
        for _ in range(6):
            data = bytearray(whole[: rng.choice([len(whole), rng.randrange(len(whole))])])
            for _ in range(3):
                data[rng.randrange(min(len(data), 200))] = rng.randrange(256)
            try:
                router.submit([said(bytes(data))])
            except InvalidRequest as error:
                problems.add(error.problem)

    assert "has an image (number 1) that is damaged or cut short" in problems


def test_a_request_is_refused_at_the_first_image_that_passes_a_limit(router, decodes, monkeypatch):
    messages = [said(*(png(20 + each) for each in range(9)))]

    assert "has 257 images; the limit is 256" in str(router.refusal([said(*[png()] * 257)]))
    assert "--language-model-only" in str(router.refusal(messages, replace(LIMITS, image_tokens=0)))
    assert not decodes
    assert "comes to 16 tokens; the workers take 15" in str(router.refusal(messages, replace(LIMITS, image_tokens=15)))
    assert router.refusal(messages, replace(LIMITS, input_tokens=40)).code == CONTEXT_LENGTH_EXCEEDED
    monkeypatch.setattr(image_intake, "MAX_PIXEL_BYTES", 2 * 3 * 32 * 32)
    assert "over 6144 bytes once they are resized" in str(router.refusal(messages))
    assert len(decodes) == 3


def test_a_tenant_whose_requests_hold_too_many_pixels_is_told_to_wait(changed):
    router = Router(changed("gemma3", size={"height": 200, "width": 200}))
    router.images.held = HeldBytes(500_000, "resized images")
    router.images.held.hold("a", 200_000)

    with pytest.raises(Overloaded, match="this tenant already holds its limit of 250000 bytes of resized images"):
        router.submit([said(png())])
    assert router.submit([said(png())], tenant="b").images
    assert router.images.held.total == 200_000


def test_an_image_is_decoded_once_for_each_tenant_and_salt(router, decodes):
    first = router.submit([said(png(), "What?")])
    assert router.submit([said("Why", png(), png())]).images[1].crops == first.images[0].crops
    assert len(decodes) == 1

    router.submit([said(png())], tenant="b")
    router.submit([said(png())], cache_salt="x")
    assert len(decodes) == 3


def test_the_cache_evicts_the_oldest_of_the_tenant_that_has_the_most():
    cache = ImageCache(tenant_bytes=3, total_bytes=4)
    image = ResizedImage(b"", (Crop(1, 1, b"x"),), 1, 0)

    for tenant, key in "a1", "b1", "b2", "b3":
        cache.put(tenant, key, image)
    cache.get("b", "1")
    cache.put("b", "4", image)
    cache.put("c", "1", image)

    assert [each for each in ("a1", "b1", "b2", "b3", "b4", "c1") if cache.get(*each)] == ["a1", "b1", "b4", "c1"]
