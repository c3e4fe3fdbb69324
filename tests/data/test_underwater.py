import csslib
from csslib.data.sources import UNDERWATER


def test_the_built_in_images_come_with_their_task_preset_and_credit():
    plan = csslib.plan(data="underwater")
    dataset, added = plan.dataset, [lesson.classes for lesson in plan.lessons[1:]]
    assert (len(dataset.train), len(dataset.val), plan.config.preset) == (450, 197, "vit")
    assert [dataset.classes[class_id] for (class_id,) in added] == ["wreck", "diver", "robot"]
    assert "SUIM" in dataset.notes[0] and (UNDERWATER / "LICENSE").is_file()
    assert sum(file.stat().st_size for file in UNDERWATER.rglob("*.*")) < 15_000_000
