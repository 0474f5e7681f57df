"""The encoder on CoLA: `COLA=FOLDER python -m benchmarks.cola [verdicts] [fp32] [bf16] [fp8]`.

FOLDER holds train.tsv and dev.tsv, which you supply: CoLA's terms allow no copy here.
"""

import os
import sys
import tempfile
from functools import partial

from benchmarks.commands import trainprint

FLIP = ("fault.step=5", "fault.tensor=blocks.0.expand.weight", "fault.index=[12,55]", "fault.bit=22")


def main() -> int:
    if not (folder := os.environ.get("COLA")):
        print("Skipped: set COLA to a folder with CoLA's train.tsv and dev.tsv.")
        return 0
    data = (f"data.train={folder}/train.tsv", f"data.eval={folder}/dev.tsv")
    passed = True
    with tempfile.TemporaryDirectory() as store:
        for part in sys.argv[1:] or ["verdicts", "fp32", "bf16", "fp8"]:
            if part == "verdicts":
                run = partial(trainprint, "run", *data, "steps=8", store=store)
                results = [run(), run(), run(*FLIP), run(ATEN_CPU_CAPABILITY="default")]
                for result in results:
                    print(result["verdict"], result["divergence"] or "", result["changes"] or "", flush=True)
                passed &= [result["verdict"] for result in results] == ["baselined", "match", "corrupt", "drift"]
                continue
            metrics = trainprint("record", *data, "epochs=4", f"precision={part}", store=store)["metrics"]
            loss, accuracy = metrics["train_loss"], metrics["train_accuracy"]
            print(f"{part}, epoch 4: training loss {loss:.3f}, training accuracy {accuracy:.3f}", flush=True)
            passed &= loss < 0.5 and accuracy > 0.76
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
