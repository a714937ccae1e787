"""Frameworks as they are installed, with `trace` in one place, against their untraced runs.

    python benchmarks/frameworks.py [job ...]

Each job takes the decorator to use, and yields the result of each round of work. A round of a
trainer is a stretch of its own loop, which runs to its end in one call.
"""

import contextlib
import itertools
import logging
import random
import statistics
import sys
import tempfile
import time
import warnings
from pydoc_data.topics import topics

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import eagertrace as et

WORDS = [word for word in " ".join(topics.values()).split() if word.isalpha()]


def passages(seed, count, longest=40):
    """English from Python's own manual."""
    draw = random.Random(seed)
    starts = [draw.randrange(len(WORDS) - longest) for _ in range(count)]
    return [" ".join(WORDS[start : start + draw.randint(5, longest)]) for start in starts]


def mlp(*sizes):
    pairs = [(nn.Linear(a, b), nn.Tanh()) for a, b in itertools.pairwise(sizes)]
    return nn.Sequential(*[layer for pair in pairs for layer in pair][:-1])


def sentence_encoder(wrap):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    encode = wrap(model.encode)
    for seed in itertools.count():
        yield torch.from_numpy(encode(passages(seed, 1 + seed % 3)))


def cross_encoder(wrap):
    from sentence_transformers import CrossEncoder

    predict = wrap(CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu").predict)
    for seed in itertools.count():
        query, *answers = passages(seed, 3, 20)
        yield torch.from_numpy(predict([(query, answer) for answer in answers]))


def text_pipeline(wrap):
    from transformers import pipeline

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    classify = wrap(pipeline("text-classification", name, device="cpu"))
    for seed in itertools.count():
        yield classify(passages(seed, 1)[0])


def lora_trainer(wrap):
    """GPT-2 with 3 layers of width 64, on batches of changing length."""
    import peft
    import transformers as hf

    sizes = {"n_embd": 64, "n_layer": 3, "n_head": 4, "n_positions": 64}
    config = hf.GPT2Config(vocab_size=256, bos_token_id=0, eos_token_id=0, **sizes)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
    model = peft.get_peft_model(hf.GPT2LMHeadModel(config), lora)
    texts = [torch.tensor([*text.encode()][:48]) for text in passages(0, 64, 12)]

    def collate(rows):
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        labels = ids.masked_fill(ids == 0, -100)
        return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}

    with tempfile.TemporaryDirectory() as folder:
        quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
        options = hf.TrainingArguments(
            folder, per_device_train_batch_size=4, num_train_epochs=4, learning_rate=1e-3, **quiet
        )
        trainer = hf.Trainer(wrap(model), options, collate, texts)
        trainer.remove_callback(hf.PrinterCallback)
        while True:
            yield trainer.train().training_loss


def lightning(wrap):
    import lightning as L

    class Classifier(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp(32, 128, 128, 128, 10)
            self.optimizer = torch.optim.AdamW(self.parameters(), 1e-3)

        def training_step(self, batch, index):
            x, y = batch
            logits = self.net(x)
            self.log("loss", loss := F.cross_entropy(logits, y))
            self.log("accuracy", (logits.argmax(1) == y).float().mean(), on_epoch=True)
            return loss

        def configure_optimizers(self):
            return self.optimizer  # Each round goes on where the last one ended.

    model = Classifier()
    batches = [(x, x[:, :10].argmax(1)) for x in torch.randn(100, 32, 32)]
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer = L.Trainer(accelerator="cpu", max_epochs=0, enable_model_summary=False, **quiet)
    fit = wrap(trainer.fit)
    while True:
        trainer.fit_loop.max_epochs += 1
        fit(model, torch.utils.data.DataLoader(batches, batch_size=None))
        yield dict(trainer.callback_metrics)


def _agent(wrap, agent, steps):
    learn = wrap(agent.learn)
    while True:
        learn(steps, reset_num_timesteps=False)
        yield torch.cat([weight.detach().flatten() for weight in agent.policy.parameters()])


def ppo(wrap):
    from stable_baselines3 import PPO

    return _agent(wrap, PPO("MlpPolicy", "CartPole-v1", n_steps=256, seed=0, device="cpu"), 256)


def sac(wrap):
    from stable_baselines3 import SAC

    options = {"learning_starts": 32, "batch_size": 64, "policy_kwargs": {"net_arch": [64, 64]}}
    return _agent(wrap, SAC("MlpPolicy", "Pendulum-v1", seed=0, device="cpu", **options), 64)


def neural_ode(wrap):
    """dopri5 takes as many steps as its error estimate asks for."""
    from torchdiffeq import odeint

    class Field(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = mlp(2, 64, 64, 2)

        def forward(self, t, y):
            return self.net(y) * 4 - y

    field, times = Field(), torch.linspace(0, 4, 5)
    solve = wrap(torch.no_grad()(lambda start: odeint(field, start, times, rtol=1e-5, atol=1e-6)))
    for scale in itertools.cycle([1, 3, 0.3, 9, 2]):
        yield solve(scale * torch.randn(16, 2))


def graph_network(wrap):
    """A training step on batches of small graphs, each with other numbers of nodes and edges."""
    from torch_geometric.data import Batch, Data
    from torch_geometric.nn import GCN, global_mean_pool

    model = GCN(8, 32, num_layers=3, out_channels=2)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)

    @wrap
    def step(batch):
        optimizer.zero_grad()
        logits = global_mean_pool(model(batch.x, batch.edge_index), batch.batch)
        (loss := F.cross_entropy(logits, batch.y)).backward()
        optimizer.step()
        return loss.item()

    def graph(nodes):
        x = torch.randn(nodes, 8)
        return Data(x, torch.randint(nodes, (2, 3 * nodes)), y=(x[:, 0].mean() > 0).long()[None])

    while True:
        yield step(Batch.from_data_list([graph(n) for n in torch.randint(8, 24, (8,)).tolist()]))


def detr_without_timm():
    """facebook/detr-resnet-50, with its backbone's weights in the same ResNet of transformers."""
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    names = {r"model\.conv1\.": "model.embedder.embedder.convolution."}
    names[r"model\.bn1\."] = "model.embedder.embedder.normalization."
    for stage, layer in itertools.product(range(4), range(3)):
        old, new = rf"layer{stage + 1}\.(\d+)", rf"encoder.stages.{stage}.layers.\1"
        names[rf"{old}\.conv{layer + 1}\."] = f"{new}.layer.{layer}.convolution."
        names[rf"{old}\.bn{layer + 1}\."] = f"{new}.layer.{layer}.normalization."
        names[rf"{old}\.downsample\.0\."] = f"{new}.shortcut.convolution."
        names[rf"{old}\.downsample\.1\."] = f"{new}.shortcut.normalization."
    config = DetrConfig(backbone_config=ResNetConfig(out_features=["stage4"]), num_labels=91)
    model, report = DetrForObjectDetection.from_pretrained(
        "facebook/detr-resnet-50", config=config, key_mapping=names, output_loading_info=True
    )
    assert not report["missing_keys"], report
    return model


def detr(wrap):
    model = wrap(detr_without_timm())
    while True:
        with torch.no_grad():
            found = model(torch.rand(1, 3, 224, 224))
        yield found.logits, found.pred_boxes


# With the rounds that are timed.
JOBS = {
    sentence_encoder: 60,
    cross_encoder: 60,
    text_pipeline: 60,
    lora_trainer: 6,
    lightning: 14,
    ppo: 9,
    sac: 12,
    neural_ode: 60,
    graph_network: 150,
    detr: 10,
}


def run(job, decorator, rounds):
    """The result of each round from seed 0, the seconds that each took, and what was decorated."""
    decorated, results, seconds = [], [], []

    def wrap(target):
        decorated.append(decorator(target))
        return decorated[0]

    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(0)
    with contextlib.closing(job(wrap)) as work:
        for _ in range(rounds):
            start = time.process_time()
            results.append(next(work))
            seconds.append(time.process_time() - start)
    return results, seconds, decorated[0]


def main(names):
    """A round's time is its CPU time on one thread: the median over the last half."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print("| job | eager | traced | speed-up | set-up | replays of the whole | of parts |")
    print("| --- " * 7 + "|")
    for job, rounds in JOBS.items():
        if job.__name__ in names or not names:
            runs = [run(job, decorator, rounds) for decorator in (lambda x: x, et.trace)]
            slow, fast = (statistics.median(seconds[rounds // 2 :]) for _, seconds, _ in runs)
            stats = et.stats(runs[1][2])
            cells = [job.__name__, f"{slow * 1e3:.1f} ms", f"{fast * 1e3:.1f} ms"]
            cells += [f"{slow / fast:.2f}×", f"{sum(runs[1][1]) - rounds * fast:.1f} s"]
            cells += [str(stats.replays), str(stats.part_replays)]
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
