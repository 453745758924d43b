"""What the node program prints, made to order. tests/real holds this against the real program."""

import json
import re

H100 = {"tflops": 700.0, "memory_gbs": 2900.0, "host_gbs": 14.0}
PROBLEMS = ("bf16-narrow", "fp32-wide", "fp64-wide")
RIGHT = "0123456789abcdef"


def steps(speed=1.0, memory=1.0, host=1.0, *, start=None, seconds=15, wrong=None, **about):
    """One GPU's answers. `wrong` gives problems other hashes; `error` ends it `at` a step."""
    error, at = about.pop("error", None), about.pop("at", "start")

    def hashes(*names):
        return {name: (wrong or {}).get(name, [RIGHT]) for name in names}

    answers = {
        "start": {"processors": 132, "cublas": 130100, "precision": "bf16"} | about,
        "host": {"host_gbs": H100["host_gbs"] * host},
        "memory": {"memory_gbs": H100["memory_gbs"] * memory, "hashes": hashes("copy")},
        "load": {
            "start_tflops": H100["tflops"] * (start or speed),
            "tflops": H100["tflops"] * speed,
            "seconds": seconds,
            "hashes": hashes("load"),
        },
        "products": {"hashes": hashes(*PROBLEMS)},
    }
    if error:
        answers = dict(list(answers.items())[: list(answers).index(at)]) | {at: {"error": error}}
    return answers


def output(by_uuid):
    lines = [{"format": 1}, {"cuda": 13000, "library": "/usr/local/cuda/lib64/libcublas.so.13"}]
    for uuid, answers in by_uuid.items():
        lines += [{"gpu": uuid, "step": step} | answer for step, answer in answers.items()]
    return "".join(f"efalaunch-compute {json.dumps(line)}\n" for line in lines)


def answer_to(script, odd=None):
    """The output for the GPUs that a script lists. `odd` gives the steps of some, by index."""
    uuids = re.findall(r'"uuid": "([^"]+)"', script)
    return output({uuid: (odd or {}).get(index) or steps() for index, uuid in enumerate(uuids)})
