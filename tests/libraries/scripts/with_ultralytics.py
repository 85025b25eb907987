"""YOLO.train from a configuration. Closing the mosaic makes it restart its workers."""

import shutil

import matplotlib
import psutil
from tracing import DATA, picture, scenario
from ultralytics import YOLO, settings
from ultralytics.models.yolo.detect import DetectionTrainer
from ultralytics.utils import USER_CONFIG_DIR

settings.update(sync=False)
shutil.copy(
    f"{matplotlib.get_data_path()}/fonts/ttf/DejaVuSans.ttf", USER_CONFIG_DIR / "Arial.ttf"
)  # or it downloads one

for folder in ("images", "labels"):
    (DATA / folder).mkdir(exist_ok=True)
for number in range(24):
    picture(number).save(DATA / f"images/{number}.jpg")
    boxes = [
        f"{(number + box) % 3} {0.3 + box / 5} 0.5 0.3 {0.3 + number / 100}\n"
        for box in range(number % 3 + 1)
    ]
    (DATA / f"labels/{number}.txt").write_text("".join(boxes))
(DATA / "data.yaml").write_text(f"path: {DATA}\ntrain: images\nval: images\nnames: [a, b, c]\n")

with scenario("train") as seen:

    class Trainer(DetectionTrainer):
        def __init__(self, *arguments, **keywords):
            super().__init__(*arguments, **keywords)
            self.args.workers = 2  # it chooses none on a CPU

        def preprocess_batch(self, batch):
            return super().preprocess_batch(seen.note(batch))

    model = YOLO("yolo11n.yaml")
    sizes = {"epochs": 3, "close_mosaic": 1, "imgsz": 64, "batch": 8, "nbs": 8}
    offline = {"pretrained": False, "amp": False, "plots": False}
    metrics = model.train(Trainer, data=DATA / "data.yaml", device="cpu", project="runs", **sizes, **offline)
    seen.keep_weights(model.trainer.model)
    seen.keep("metrics", metrics.results_dict)
    assert psutil.Process().children() == []
