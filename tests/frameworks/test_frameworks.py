"""Frameworks, unmodified, give what they give untraced, and replay.

`make frameworks` installs them all and runs this. Otherwise only torchdiffeq runs.
"""

import os

import frameworks
import pytest
import torch
from harness import assert_same

import eagertrace as et
from eagertrace.tracing.watch.listener import BUG

pytestmark = pytest.mark.filterwarnings("ignore")

everything = pytest.mark.skipif(not os.environ.get("FRAMEWORKS"), reason="run make frameworks")


def case(job, rounds, replays):
    return pytest.param(job, rounds, replays, id=job.__name__)


def gives_the_same_and_replays(job, rounds, replays):
    expected, _, _ = frameworks.run(job, lambda target: target, rounds)
    actual, _, traced = frameworks.run(job, et.trace, rounds)
    assert_same(actual, expected)
    stats, story = et.stats(traced), et.explain(traced)
    assert stats.replays + stats.part_replays >= replays, story
    assert BUG not in story


@everything
@pytest.mark.parametrize(
    ("job", "rounds", "replays"),
    [
        case(frameworks.sentence_encoder, 10, 5),
        case(frameworks.cross_encoder, 10, 5),
        case(frameworks.text_pipeline, 8, 4),
        case(frameworks.lora_trainer, 1, 50),
        case(frameworks.lightning, 2, 300),
        case(frameworks.ppo, 2, 500),
        case(frameworks.sac, 2, 500),
        case(frameworks.graph_network, 8, 5),
        case(frameworks.detr, 3, 2),
    ],
)
def test_a_framework_gives_the_same_and_replays(job, rounds, replays):
    gives_the_same_and_replays(job, rounds, replays)


def test_a_solver_replays_in_parts_and_the_test_that_ends_its_steps_is_named():
    with pytest.warns(et.TraceWarning, match=r"rk_common.py:\d+  while next_t > "):
        gives_the_same_and_replays(frameworks.neural_ode, 8, 100)


@everything
def test_generate_replays_its_steps_when_it_is_traced_itself():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2, bos_token_id=0)
    config.eos_token_id = None
    model = GPT2LMHeadModel(config).eval()
    generate = et.trace(model.generate)
    for length in range(3, 9):
        prompt, options = torch.randint(64, (1, length)), {"max_new_tokens": 6 + length}
        assert_same(generate(prompt, **options), model.generate(prompt, **options))
    assert generate.stats.part_replays >= 20, generate.explain()
