"""Requests with images, in a fleet where only some workers have a vision tower."""

from fake_dispatch import Rig


def test_images_go_only_to_a_worker_whose_tower_takes_them_and_hold_up_no_text():
    rig = Rig()
    small, large = rig.worker(max_image_tokens=10), rig.worker(max_image_tokens=64)

    pictures = [rig.call(f"image {each}", image_tokens=(4, 64)) for each in range(5)]
    text = rig.call("text")
    small.step(4)
    assert text.completed
    large.step(20)

    assert small.prompts() == ["text"]
    assert all(each.completed for each in pictures)


def test_a_request_whose_last_tower_has_gone_fails_with_the_cause():
    rig = Rig(failover_timeout=5)
    text_only, with_tower = rig.worker(), rig.worker(max_image_tokens=64)
    caller = rig.call(image_tokens=(64,))
    with_tower.step()

    with_tower.drop()
    rig.clock.advance(6)

    assert "no worker with a vision tower" in str(caller.error)
    assert not text_only.submits


def test_a_draining_worker_keeps_the_images_that_no_other_can_take():
    rig = Rig()
    rig.worker()
    with_tower = rig.worker(max_image_tokens=64)
    caller = rig.call(image_tokens=(64,))

    with_tower.drain(overdue=True)
    with_tower.step(4)

    assert caller.completed
