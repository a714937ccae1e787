"""Make the tables and the chart for the docs, from the results of both races.

python race.py --json > race.jsonl
python job_race.py --json > jobs.jsonl
python chart.py race.jsonl jobs.jsonl ../docs/race.svg
"""

import json
import math
import statistics
import sys
from pathlib import Path

PEERS = {"jit": "TorchScript", "compile": "torch.compile", "ort": "ONNX Runtime"}
PEERS["openvino"] = "OpenVINO"
TITLES = PEERS | {"ctranslate2": "CTranslate2"}
REAL_MODELS = ("resnet50", "mobilenet", "minilm", "gpt2", "vit", "unet")
ROW, LEFT, WIDTH = 32, 110, 420
STYLE = """text { font: 12px system-ui, sans-serif; fill: #59636e } .name { fill: #1f2328 }
.title { fill: #1f2328; font-weight: 600 } .ours { fill: #0969da } .peer { fill: #afb8c1 }
@media (prefers-color-scheme: dark) {
  text { fill: #9198a1 } .name, .title { fill: #f0f6fc }
  .ours { fill: #4493f8 } .peer { fill: #59636e } }"""


def read(path):
    lines = Path(path).read_text(encoding="utf-8").splitlines()
    return {name: results for line in lines for name, results in json.loads(line).items()}


def speed(results, runner, key):
    """Times as fast as eager."""
    return results["eager"][key] / results[runner][key]


def best_peer(results, key):
    peers = [name for name in TITLES if key in results.get(name, {})]
    return min(peers, key=lambda name: results[name][key], default=None)


def gain(results):
    return results[best_peer(results, "call")]["call"] / results["eagertrace"]["call"]


def duration(result):
    if "call" not in result:
        return "fails" if result else ""
    seconds = result["call"]
    return f"{seconds * 1e6:.3g} µs" if seconds < 9.995e-4 else f"{seconds * 1e3:.3g} ms"


def race_table(race):
    names = ["eager", *PEERS, "eagertrace"]
    titles = [*(PEERS.get(name, name) for name in names), "Over the best peer", "Of peak"]
    yield f"| Workload | {' | '.join(titles)} | Set-up, s | torch.compile's |"
    yield "| --- |" + " ---: |" * (len(names) + 4)
    for workload, results in race.items():
        cells = [duration(results.get(name, {})) for name in names]
        setups = [f"{results[name]['setup']:.1f}" for name in ("eagertrace", "compile")]
        share = f"{results['eagertrace']['peak']:.0%}" if "peak" in results["eagertrace"] else ""
        yield f"| {' | '.join([workload, *cells, f'{gain(results):.2f}×', share, *setups])} |"
    for title, is_real in ("real models", True), ("small workloads", False):
        gains = [
            gain(results) for name, results in race.items() if (name in REAL_MODELS) == is_real
        ]
        yield f"\nGeometric mean of the {title}: {statistics.geometric_mean(gains):.2f}"
    for name in ("eagertrace", "compile"):
        yield f"Set-up of {name}: {sum(results[name]['setup'] for results in race.values()):.1f} s"


def jobs_table(jobs):
    yield "| Job | Eager, s | Total | Steady | Agree | Best peer, steady |"
    yield "| --- | ---: | ---: | ---: | ---: | --- |"
    for job, results in jobs.items():
        speeds = [f"{speed(results, 'eagertrace', key):.2f}×" for key in ("total", "steady")]
        peer = best_peer(results, "steady")
        rival = f"{speed(results, peer, 'steady'):.2f}× {TITLES[peer]}" if peer else ""
        eager, agree = results["eager"]["total"], results["eagertrace"]["agree"]
        yield f"| {' | '.join([job, f'{eager:.1f}', *speeds, f'{agree:.0%}', rival])} |"


def chart(race, jobs):
    models = {name: results for name, results in race.items() if name in REAL_MODELS}
    groups = {
        "Whole jobs, once under way": (jobs, "steady"),
        "One call of a model": (models, "call"),
    }
    most = max(speed(x, "eagertrace", key) for rows, key in groups.values() for x in rows.values())
    width, height = LEFT + WIDTH + 130, ROW * (len(jobs) + len(models) + len(groups) + 1)
    size = f'viewBox="0 0 {width} {height}" width="{width}"'
    yield f'<svg xmlns="http://www.w3.org/2000/svg" {size}><style>{STYLE}</style>'
    yield '<text x="4" y="16">Speed over eager (log scale): eagertrace, and its best peer</text>'
    top = 0
    for title, (rows, key) in groups.items():
        top += ROW
        yield f'<text class="title" x="4" y="{top + 20}">{title}</text>'
        for name, results in rows.items():
            top += ROW
            yield f'<text class="name" x="4" y="{top + 11}">{name}</text>'
            yield from bar("ours", top, speed(results, "eagertrace", key), most, "")
            if peer := best_peer(results, key):
                yield from bar("peer", top + 13, speed(results, peer, key), most, TITLES[peer])
    yield "</svg>\n"


def bar(kind, top, times, most, label):
    length = max(WIDTH * math.log(times, most), 1)
    yield f'<rect class="{kind}" x="{LEFT}" y="{top}" width="{length:.0f}" height="12"/>'
    yield f'<text x="{LEFT + length + 5:.0f}" y="{top + 10}">{times:.1f}× {label}</text>'


if __name__ == "__main__":
    race, jobs = map(read, sys.argv[1:3])
    print("\n".join([*jobs_table(jobs), "", *race_table(race)]))
    Path(sys.argv[3]).write_text("\n".join(chart(race, jobs)), encoding="utf-8")
