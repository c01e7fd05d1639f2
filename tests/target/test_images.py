"""With images, stages and the engine compute what transformers does with the processor's own inputs."""

import copy
from functools import cache
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoModelForImageTextToText
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from ds_dflash.compiler import Compiler
from ds_dflash.config.data import DataConfig
from ds_dflash.data.conversations.conversation import images_in
from ds_dflash.data.template.chat_template import Template, TemplateRejection, prompt_ids
from ds_dflash.decoding import engine
from ds_dflash.decoding.one_pass import logits_with_images
from ds_dflash.errors import UserError
from ds_dflash.images.table import image_ids
from ds_dflash.images.urls import decode
from ds_dflash.target import vision as vision_module
from ds_dflash.target.architecture import layer_list
from ds_dflash.target.image_rules import ImageRules
from ds_dflash.target.linear_attention import allow_cpu
from ds_dflash.target.past import Chunk
from ds_dflash.target.tower import Tower, keep_only_tower
from ds_dflash.target.vision import Span
from tests.target.checkpoints import target_at
from tests.tiny_vision import FAMILIES, picture, save_target, user

CPU = torch.device("cpu")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
WIDE, TALL, OTHER_WIDE = picture(48, 16), picture(16, 40, 1), picture(48, 16, 2)
LONG = "What is in this picture, and what is not? "
CHATS = [
    [user("No picture.")],
    [user(LONG, WIDE, "Say.")],
    [user(LONG, OTHER_WIDE, "Say.")],
    [user(TALL, TALL, "and", WIDE), {"role": "assistant", "content": "Noise."}, user("And this?", OTHER_WIDE)],
]
NEW_TOKENS = 6


@pytest.fixture(autouse=True)
def fresh_compiler_and_exact_convolutions(monkeypatch):
    """The families have more graphs than one function may."""
    torch.compiler.reset()
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    @cache
    def make(family):
        folder = save_target(tmp_path_factory.mktemp(family), family)
        target = target_at(folder)
        model = AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager")
        allow_cpu(model)
        labelled = [labelled_ids(target, chat) for chat in CHATS]
        return SimpleNamespace(
            target=target,
            prompts=[ids for ids, _ in labelled],
            images=[images for _, images in labelled],
            own=[own_results(target, model, chat) for chat in CHATS],
        )

    return make


def labelled_ids(target, chat):
    processor = target.image_processor
    return processor.label(prompt_ids(target.tokenizer, chat, None, DataConfig(), {}, processor), images_in(chat))


@torch.no_grad()
def own_results(target, model, chat):
    """The ids, what each layer passes on, the logits and the greedy response, by transformers alone."""
    messages = [message | {"content": message.get("parts", message["content"])} for message in chat]
    text = target.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    pictures = [list(map(decode, images_in(chat)))] if images_in(chat) else None
    inputs = target.image_processor.facts.processor(text=[text], images=pictures, return_tensors="pt")
    states = []
    readers = [*layer_list(model)[1:], model.get_decoder().norm]
    hooks = [each.register_forward_pre_hook(lambda _, given: states.append(given[0][0].clone())) for each in readers]
    logits = model(**inputs).logits[0]
    for hook in hooks:
        hook.remove()
    written = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=[])
    ids = inputs["input_ids"][0].tolist()
    return SimpleNamespace(ids=ids, states=torch.stack(states), logits=logits, response=written[0, len(ids) :].tolist())


def stages(target, cuts, device=CPU, backend="none"):
    for layers in cuts:
        vision = target.load_vision(target.image_processor.table, "fp32", device, layers.start)
        yield target.load_stage(layers, range(4), layers.stop == 4, "fp32", device, Compiler(backend, device), vision)


def run(pipeline, tokens, positions, **options):
    stream, features = None, []
    for stage in pipeline:
        features.append(torch.empty(len(stage.taps), len(tokens), stage._config.hidden_size, device=stage.device))
        stream = stage.run(np.array(tokens), positions, stream, features[-1], **options)
    return stream, torch.cat(features).cpu()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_packed_row_in_stages_has_transformers_features_and_teacher(case, family, device):
    given, device = case(family), torch.device(device)
    placeholder = given.target.image_processor.facts.token_id
    for ids, own in zip(given.prompts, given.own, strict=True):
        assert [min(token, 1000) for token in ids] == [1000 if token == placeholder else token for token in own.ids]
    tokens = [token for ids in given.prompts for token in ids]
    positions = np.concatenate([np.arange(len(ids)) for ids in given.prompts])
    backend = "inductor" if device.type == "cuda" else "none"
    pipeline = list(stages(given.target, [range(1), range(1, 2), range(2, 4)], device, backend))
    stream, features = run(pipeline, tokens, positions)
    tolerance = {"atol": 2e-4, "rtol": 2e-4} if device == CPU else {"atol": 5e-2, "rtol": 5e-2}
    states = torch.cat([own.states for own in given.own], 1)
    if device != CPU and family.startswith("qwen3_5"):
        # fla's kernels multiply in TF32, which moves single values by more than that.
        assert ((features - states).norm(dim=-1) / states.norm(dim=-1)).max() < 5e-2
    else:
        torch.testing.assert_close(features, states, **tolerance)
    ids, probs = (
        torch.empty(len(tokens), 3, dtype=torch.long, device=device),
        torch.empty(len(tokens), 3, device=device),
    )
    pipeline[-1].predict(stream, ids, probs)
    expected = torch.cat([own.logits for own in given.own]).softmax(-1)
    torch.testing.assert_close(probs.cpu(), expected.topk(3).values, **tolerance)
    torch.testing.assert_close(probs.cpu(), expected.gather(1, ids.cpu()), **tolerance)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "qwen3_5", "mistral3"])
def test_passes_that_end_within_images_give_the_same(case, family):
    given = case(family)
    tokens, size = np.array(given.prompts[3]), 7
    (stage,) = stages(given.target, [range(4)])
    stage.reserve_past(len(tokens), size)
    features = []
    for start in range(0, len(tokens), size):
        stop = min(start + size, len(tokens))
        options = {
            "chunks": [Chunk(start, stop - start, False, len(tokens))],
            "spans": [Span(tokens[:stop], start, stop)],
        }
        features.append(run([stage], tokens[start:stop], np.arange(start, stop), **options)[1])
    torch.testing.assert_close(torch.cat(features, 1), given.own[3].states, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_responses_are_transformers_whatever_is_cached_or_cut(case, family, device, monkeypatch):
    given, device = case(family), torch.device(device)
    monkeypatch.setattr(engine, "PREFILL_TOKENS", 77 if family == "gemma4" else 13)
    target = given.target
    vision = target.load_vision(target.image_processor.table, "fp32", device)
    model = target.load(device, "fp32")
    decoder = engine.Engine(model, batch_size=3, context_tokens=512, vision=vision)
    expected = [own.response for own in given.own]
    assert decoder.generate(given.prompts, NEW_TOKENS) == expected
    # Now the cache has their starts, and each gets another batch slot.
    assert decoder.generate(given.prompts[::-1], NEW_TOKENS) == expected[::-1]
    logits = logits_with_images(model, vision, given.prompts[3], 2).cpu()
    torch.testing.assert_close(logits, given.own[3].logits[-2:], atol=5e-3, rtol=5e-3)
    assert not torch.allclose(given.own[1].logits[-1], given.own[2].logits[-1], atol=1e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_features_in_bf16_pass_the_check_and_are_near_those_in_fp32(case, family, device):
    given = case(family)
    tokens = np.array(given.prompts[3])
    table, spans = given.target.image_processor.table, [Span(tokens, 0, len(tokens))]
    exact, rounded = (
        given.target.load_vision(table, precision, torch.device(device)).for_pass(spans).features.embeddings
        for precision in ("fp32", "bf16")
    )
    assert rounded.dtype == torch.bfloat16 and (rounded - exact).norm() < 0.1 * exact.norm()


@pytest.mark.parametrize("family", ["idefics3", "smolvlm"])
def test_smolvlms_patches_keep_their_positions_in_bf16(case, family):
    config = copy.deepcopy(case(family).target.hf_config)
    # A 26th has no exact form in bf16.
    side = config.vision_config.image_size = 26 * config.vision_config.patch_size
    ids = torch.full((1, 26**2 // config.scale_factor**2), config.image_token_id)
    found = []
    for dtype in (torch.float32, torch.bfloat16):
        model = AutoModelForImageTextToText.from_config(config, dtype=dtype)
        keep_only_tower(model)
        table = model.model.vision_model.embeddings.position_embedding
        table.register_forward_pre_hook(lambda _, given: found.append(given[0][0].tolist()))
        Tower(model, dtype, CPU).encode([{"input_ids": ids, "pixel_values": torch.ones(1, 1, 3, side, side)}])
    assert found[0] == found[1]


def test_small_images_of_one_shape_share_a_call_whatever_the_last_pass_had(case, monkeypatch):
    target = case("qwen3_vl").target
    vision = target.load_vision(target.image_processor.table, "fp32", CPU)
    squares = [picture(16, 16, seed) for seed in range(20, 24)]
    ids, images = labelled_ids(target, [user(squares[0], WIDE, *squares[1:])])
    monkeypatch.setattr(vision_module, "BATCH_TOKENS", 3 * images[0].layout.tokens)
    batches, encode = [], vision._tower.encode
    monkeypatch.setattr(vision._tower, "encode", lambda prompts: batches.append(len(prompts)) or encode(prompts))
    for _ in range(2):
        vision.for_pass([Span(np.array(ids), 0, len(ids))], poll=lambda: batches.append("poll"))
    assert [each for each in batches if each != "poll"] == [1, 3, 1] * 2
    assert all("poll" in pair for pair in pairwise(batches)), "transfers go on between the calls"


def test_the_next_rows_images_are_prepared_and_transfers_go_on_while_a_row_is_encoded(case, monkeypatch):
    monkeypatch.setattr(vision_module, "IMAGES_AHEAD", 2)
    monkeypatch.setattr(vision_module, "BATCH_TOKENS", 1)
    target = case("qwen3_vl").target
    processor = target.image_processor
    (stage,) = stages(target, [range(4)])
    urls = [picture(16, 16, seed) for seed in range(10, 17)]
    rows = [labelled_ids(target, [user(*part)]) for part in (urls[:4], urls[4:])]
    prepared, polls = [], []
    monkeypatch.setattr(processor, "inputs", lambda url, inputs=processor.inputs: prepared.append(url) or inputs(url))
    stage.vision.expect(image_ids(rows[0][0]) + image_ids(rows[1][0]))
    run([stage], rows[0][0], np.arange(len(rows[0][0])), between_layers=lambda: polls.append(1))
    stage.vision._pool.shutdown()
    assert sorted(prepared) == sorted(urls[:6])
    assert len(polls) >= 4 + 4, "once for each image and each layer"


@pytest.mark.parametrize(("context_tokens", "least", "most"), [(10**6, 256, 256), (100, 100, 180)])
def test_memory_is_measured_for_the_largest_image_that_can_come(case, monkeypatch, context_tokens, least, most):
    monkeypatch.setattr(vision_module, "MAX_PIXELS", 400**2)
    target = target_at(case("qwen3_vl").target.config.model, image_args={"max_pixels": 128**2})
    vision = target.load_vision(target.image_processor.table, "fp32", CPU)
    assert least <= len(vision.encode_largest_picture(context_tokens).embeddings) <= most


@pytest.mark.parametrize(
    ("family", "change", "finding"),
    [
        ("qwen3_vl", {"has_grid": False}, "positions in and after an image differ"),
        ("qwen3_vl", {"fed_layers": 1}, "other layers get an image's features"),
        ("gemma3", {"two_way_layers": frozenset({0, 2})}, "attend to other tokens"),
        ("mistral3", {"two_way_layers": frozenset({1})}, "attend to other tokens"),
    ],
)
def test_a_model_that_treats_images_otherwise_is_refused(case, monkeypatch, family, change, finding):
    target = case(family).target
    rules = ImageRules.of(target.hf_config)._replace(**change)
    monkeypatch.setattr(ImageRules, "of", lambda _: rules)
    with pytest.raises(UserError, match=f"cannot be shown images.*{finding}"):
        target.load_vision(target.image_processor.table, "fp32", CPU)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_rows_with_and_without_images_share_their_graphs(case, family):
    given = case(family)
    pipeline = list(stages(given.target, [range(4)], backend="aot_eager"))
    tokens = given.prompts[3]
    run(pipeline, [5] * len(tokens), np.arange(len(tokens)))
    with torch.compiler.set_stance("fail_on_recompile"):
        _, features = run(pipeline, tokens, np.arange(len(tokens)))
    torch.testing.assert_close(features, given.own[3].states, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize(
    ("arguments", "tokens"),
    [({}, 16), ({"max_pixels": 256}, 4), ({"size": {"longest_edge": 256}}, 4), ({"min_pixels": 1600}, 25)],
)
def test_one_of_qwens_limits_alone_takes_effect(case, arguments, tokens):
    target = target_at(case("qwen3_vl").target.config.model, image_args=arguments)
    assert target.image_processor.layout(picture(32, 32)).tokens == tokens


@pytest.mark.parametrize(("family", "arguments"), [("qwen3_vl", {"max_pixels": "1M"}), ("idefics3", {"size": "big"})])
def test_a_mistaken_value_is_the_fault_of_the_setting_and_not_of_an_image(case, family, arguments):
    target = target_at(case(family).target.config.model, image_args=arguments)
    with pytest.raises(UserError, match=r"target.image_args: the target's image processor refuses them"):
        target.image_processor.layout(WIDE)


def test_a_package_that_the_processor_lacks_is_named_in_whole_sentences(case, monkeypatch):
    def refuse(*_, **__):
        raise ImportError("\nThis requires the Torchvision library. See the\ninstallation page.\n")

    target = target_at(case("mistral3").target.config.model)
    monkeypatch.setattr(AutoImageProcessor, "from_pretrained", refuse)
    with pytest.raises(UserError, match=r"requires the Torchvision library\. See the installation page\.$"):
        target.image_processor.layout(WIDE)


def test_a_text_that_holds_gemmas_placeholder_is_refused(case):
    with pytest.raises(TemplateRejection, match="an image would lose its place to the <soft>"):
        labelled_ids(case("gemma3").target, [user("What is <soft>?", WIDE)])


def test_a_text_that_holds_the_mark_of_an_image_is_refused(case):
    target = case("idefics3").target
    template = Template(target.tokenizer, DataConfig(), target.image_processor)
    with pytest.raises(Exception, match="an image has no place of its own in the prompt, which has <image> 2 times"):
        template.render([user("<image>", WIDE)], None, prompt=True)
