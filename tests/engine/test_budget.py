"""Pictures and pages shrink to fit the context and the encoder, in every family. No model runs."""

import math
from contextlib import suppress

import pytest
from PIL import Image

from tests.processors.media import drawn
from tests.support.pictures import user
from tests.support.rig import result_of
from vlm import InvalidInput
from vlm.checkpoint import Checkpoint
from vlm.engine.frontend import Frontend
from vlm.engine.request.budget import Budget, Found
from vlm.engine.request.decode import read_request
from vlm.errors import LoadError, TooLong
from vlm.models.registry import family_of
from vlm.processors.media.pictures import Picture
from vlm.processors.media.policy import MediaPolicy
from vlm.processors.parts import Opened
from vlm.wire import Ready

PHOTO = drawn.saved(Image.new("L", (4000, 3000), 90), "JPEG")
ICON = drawn.saved(Image.new("L", (112, 112), 90), "PNG")
ROOMY = 1 << 17


def document(pages):
    page = Image.new("1", (612, 792))
    return drawn.saved(page, "PDF", save_all=True, append_images=[page] * (pages - 1))


def drafter(folder):
    frontend = Frontend(Checkpoint(folder))

    def draft(*parts, context=ROOMY, item=ROOMY, slice=ROOMY, text="Describe it.", **options):
        intake = frontend.intake(Ready("", context, 1, item, slice, 384), MediaPolicy(), True)
        try:
            return result_of(intake.draft(read_request([user(*parts, text)], options)))
        finally:
            intake.close()

    return draft


@pytest.fixture(scope="module")
def draft(tiny_qwen):
    return drafter(tiny_qwen)


def published_processors(shared):
    """One for each family that has a published picture config, so a new family is tested too."""
    found = {}
    for path in sorted((shared / "checkpoints").glob("*/*processor_config.json")):
        with suppress(LoadError):
            checkpoint = Checkpoint(path.parent)
            found.setdefault(family_of(checkpoint).processor, checkpoint)
    return [make(checkpoint) for make, checkpoint in found.items()]


def fitted(processor, detail, context=ROOMY, item=ROOMY):
    """The view of a wide photo, beside 20 tokens of text."""
    budget = Budget(processor, Ready("", context, 1, item, item, 384))
    options, picture = {"detail": detail}, Picture((6000, 2000), b"", None)
    found = Found(Opened(options, [picture]), [budget.smallest(picture, options)])
    (part,) = read_request([user(b"")], {}).messages[0].parts

    def build(views):
        return range(20 + views[part][0].seen.tokens), ""

    return budget.fit({part: found}, 1, build, bounded=True)[0][part][0]


def test_every_family_shrinks_to_fit(shared, tiny_smol):
    processors = [*published_processors(shared), Frontend(Checkpoint(tiny_smol)).processor]
    processors = [each for each in processors if "image" in each.placeholders]
    assert len(processors) >= 5
    for processor in processors:
        whole = fitted(processor, "high")
        own, low = whole.seen, fitted(processor, "low").seen
        is_one_item = len(whole.sources) == 1  # the encoder's limit is on each item
        assert low.tokens < own.tokens and not own.shrunk and not low.shrunk
        for most in (low.tokens, (low.tokens + own.tokens) // 2, own.tokens - 1):
            for limit in [{"context": most + 21}] + [{"item": most}] * is_one_item:
                seen = fitted(processor, "high", **limit).seen
                assert seen.shrunk and seen.size == (6000, 2000)
                assert max(0.9 * low.tokens, most / 4) <= seen.tokens <= most
        with pytest.raises(TooLong) as caught:
            fitted(processor, "high", context=low.tokens + 20)
        assert "detail" not in str(caught.value)


def test_the_text_around_tiles_is_counted(tiny_smol):
    draft = drafter(tiny_smol)
    low, own = (len(draft(PHOTO, detail=detail).prompt) for detail in ("low", "high"))
    for context in (low + 1, (low + own) // 2, own):
        made = draft(PHOTO, context=context, max_tokens=1)
        assert made.media[0].shrunk and len(made.prompt) < context


def test_a_photo_takes_what_the_encoder_has(draft):
    (seen,) = draft(PHOTO, slice=1000).media
    assert seen.shrunk and 900 < seen.tokens <= 1000
    assert seen.seen_size[0] / seen.seen_size[1] == pytest.approx(4 / 3, rel=0.05)


def test_a_video_takes_what_the_encoder_has(draft):
    clip = {"type": "video", "video": [Image.new("RGB", (896, 448))] * 2}
    assert not draft(clip).media[0].shrunk
    (seen,) = draft(clip, slice=200).media
    assert seen.shrunk and 150 < seen.tokens <= 200


def test_the_reply_gets_its_room_and_a_follow_up_changes_nothing(draft):
    first = draft(PHOTO, context=1200, max_tokens=500)
    assert 500 <= 1200 - len(first.prompt) < 700
    sizes = {draft(PHOTO, context=1200, max_tokens=9, text="a " * n).media[0] for n in (1, 50)}
    assert len(sizes) == 1


def test_a_picture_that_leaves_room_is_untouched(draft):
    own = draft(PHOTO)
    tight = draft(PHOTO, context=len(own.prompt) + 16, max_tokens=16)
    greedy = draft(PHOTO, context=len(own.prompt) * 3 // 2, max_tokens=ROOMY)
    assert tight.media == greedy.media == own.media


def test_only_large_pictures_with_no_size_set_give_way(draft):
    sized = {"type": "image", "image": PHOTO, "max_pixels": 600 * 28 * 28}
    alone = draft(ICON, sized).media
    icon, fixed, free = draft(ICON, sized, PHOTO, context=1500, max_tokens=9).media
    assert [icon, fixed] == alone
    assert free.shrunk and 256 < free.tokens < fixed.tokens


def test_pictures_leave_a_share_to_a_video(draft):
    clip = {"type": "video", "video": [Image.new("RGB", (896, 448))] * 8}
    photo, video = draft(PHOTO, clip, context=1200, max_tokens=9).media
    assert photo.shrunk and min(photo.tokens, video.tokens) > 300


def test_pages_share_the_context_equally(draft):
    media = draft(document(6), context=3000).media
    assert len(media) == 6 and len(set(media)) == 1
    assert media[0].shrunk and 1800 < 6 * media[0].tokens <= 2250
    assert math.prod(media[0].seen_size) == media[0].tokens * 28 * 28


@pytest.mark.parametrize(
    ("parts", "options", "helps", "useless"),
    [
        ([document(20)], {}, "pages", "detail"),
        ([document(20)], {"detail": "low"}, "pages", "detail"),
        ([PHOTO] * 20, {}, "fewer pictures", "pages"),
        ([PHOTO], {"min_pixels": 2_000_000}, "leave out min_pixels", "pages"),
        ([PHOTO], {"detail": "original"}, "leave out detail", "fewer"),
        ([PHOTO], {"text": "a b " * 2000}, "shorten the text", "max_pixels"),
        ([PHOTO], {"slice": 100}, "memory for 100; set a low max_pixels", "detail"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_gives_advice_that_would_help(draft, parts, options, helps, useless):
    with pytest.raises(InvalidInput, match=helps) as caught:
        draft(*parts, context=900, **options)
    assert useless not in str(caught.value)


def test_a_single_tile_is_not_told_to_shrink(tiny_smol):
    draft = drafter(tiny_smol)
    with pytest.raises(TooLong, match="max_model_len") as caught:
        draft(PHOTO, context=len(draft(PHOTO, detail="low").prompt))
    assert "max_pixels" not in str(caught.value)
