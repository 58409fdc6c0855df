"""Times the answer to a long opening that was read before its model was unloaded.

    python benchmarks/long_prompt.py [--shape]

Both servers get the same requests, in Ollama's API. A new session has the opening and another
question. A conversation has the opening and every earlier turn. It uses the installed, activated
engine. `--shape` takes the 0.8B shape, whose linear layers can't be rewound, and leaves Ollama out.
"""

import json
import tempfile
import time
from contextlib import ExitStack
from itertools import count
from pathlib import Path

import peers
from harness import (
    argument_parser,
    imported,
    in_turns,
    qwen_shape,
    ratio,
    serving,
    spread,
    warm_memory,
)
from question import default_file

from veizik.cli.console import table

_TEMPLATE = (
    "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}"
    "<|im_start|>assistant\n"
)
_TOKENS = 3000
_NUMBERS = count(1000)


def ask(port, model, messages):
    """Return the seconds to one token and the prompt's length, and then unload the model."""
    body = {"model": model, "messages": messages, "stream": False, "think": False}
    began = time.perf_counter()
    reply = json.load(peers.ask(port, "/api/chat", body | {"options": {"num_predict": 1}}))
    seconds = time.perf_counter() - began
    peers.ask(port, "/api/chat", {"model": model, "keep_alive": 0}).read()
    while json.load(peers.ask(port, "/api/ps"))["models"]:
        time.sleep(0.02)
    time.sleep(1)
    return seconds, reply["prompt_eval_count"]


def opening(rules):
    first = next(_NUMBERS)
    text = " ".join(f"Rule {first + number} is to be brief." for number in range(rules))
    return [{"role": "system", "content": text}]


def question():
    return [{"role": "user", "content": f"{next(_NUMBERS)}. Why is the sky blue?"}]


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--shape", action="store_true", help="the 0.8B shape, and not SmolLM2")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        scratch = Path(folder)
        if options.shape:
            weights = qwen_shape(scratch, "q4_k_m")
        else:
            (weights := scratch / "model.gguf").write_bytes(default_file(scratch).read_bytes())
        ours = stack.enter_context(serving()), stack.enter_context(imported("bench-long", weights))
        rules = _TOKENS * 50 // ask(*ours, opening(50) + question())[1]
        known, turns = opening(rules), []
        print(f"The prompt has {ask(*ours, known + question())[1]:,} tokens.")

        def go_on():
            turns.extend(question())
            seconds, _ = ask(*ours, known + turns)
            turns.append({"role": "assistant", "content": "Light is scattered by the air. " * 20})
            return seconds

        measures = {
            "veizik, a new session": lambda: ask(*ours, known + question())[0],
            "veizik, a conversation that goes on": go_on,
            "veizik, a new opening": lambda: ask(*ours, opening(rules) + question())[0],
        }
        if not options.shape:
            port = stack.enter_context(peers.ollama(scratch, weights, _TEMPLATE)).port
            measures["Ollama, a new session"] = lambda: ask(port, "peer", known + question())[0]
        samples = in_turns(measures, options.rounds, warm_memory)
    last = list(samples.values())[-1]
    rows = [(who, spread(each, 2), f"{ratio(each, last):.3f}") for who, each in samples.items()]
    table(rows, ("AFTER AN UNLOAD", "SECONDS", "/ LAST ROW (target 0.05)"))


if __name__ == "__main__":
    main()
