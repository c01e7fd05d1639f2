"""What training on images gains: two drafters of equal steps, measured behind held-out images.

The script draws bar charts, line charts and forms. One launch gets the prompts with their images,
and the other only their text. No two prompts have the same text, or that launch would train on
fewer responses.
"""

import argparse
import json
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import yaml
from PIL import Image, ImageDraw, ImageFont

import ds_dflash
from benchmarks.runs import launch
from benchmarks.side_by_side import device_name
from ds_dflash.run_folder import RunFolder

_SIDE = 512
_THINGS = ("Sales", "Visitors", "Rainfall", "Orders", "Returns", "Costs", "Members", "Tickets")
_GROUPS = (
    ("Jan", "Feb", "Mar", "Apr", "May", "Jun"),
    ("North", "South", "East", "West"),
    ("2019", "2020", "2021", "2022", "2023"),
    ("Apples", "Pears", "Plums", "Figs", "Limes"),
)
_COLOURS = ("red", "blue", "green", "orange", "purple", "black")
_FORMS = ("Invoice", "Order form", "Delivery note", "Receipt", "Repair ticket")
_FIELDS = ("Number", "Quantity", "Price", "Tax", "Total", "Weight", "Room", "Account")
_READERS = ("manager", "customer", "student", "banker", "colleague", "supplier", "teacher")
_TOWNS = ("Leeds", "Lyon", "Osaka", "Lima", "Perth", "Accra", "Pune", "Bergen", "Quito", "Denver")
_ASKS = (
    "Describe this {kind} in detail.",
    "What does this {kind} say about {label}? Explain.",
    "Summarise this {kind}, and compare {label} with {other}.",
    "List all that this {kind} shows, beginning with {label}.",
    "Write a short report on {label} and {other} from this {kind}.",
)


def draw_chart(rng: random.Random, pen: ImageDraw.ImageDraw) -> tuple[str, tuple[str, ...]]:
    """Returns its kind and its labels."""
    labels = rng.choice(_GROUPS)
    values = [rng.randint(5, 99) for _ in labels]
    colour = rng.choice(_COLOURS)
    step = (_SIDE - 80) // len(labels)
    tops = [(40 + step * index + step // 2, 440 - 3 * value) for index, value in enumerate(values)]
    has_bars = rng.random() < 0.5
    pen.text((40, 30), rng.choice(_THINGS), "black")
    pen.line([(40, 100), (40, 440), (_SIDE - 30, 440)], "black", 2)
    if not has_bars:
        pen.line(tops, colour, 4)
    for (x, y), label, value in zip(tops, labels, values, strict=True):
        if has_bars:
            pen.rectangle((x - step // 3, y, x + step // 3, 440), colour)
        pen.text((x, y - 6), str(value), "black", anchor="mb")
        pen.text((x, 450), label, "black", anchor="mt")
    return "bar chart" if has_bars else "line chart", labels


def draw_form(rng: random.Random, pen: ImageDraw.ImageDraw) -> tuple[str, tuple[str, ...]]:
    """Returns its kind and its labels."""
    kind = rng.choice(_FORMS)
    labels = tuple(rng.sample(_FIELDS, rng.randint(3, 6)))
    pen.text((40, 30), kind, "black")
    for index, label in enumerate(labels):
        y = 100 + 60 * index
        pen.text((40, y), f"{label}:", "black")
        pen.rectangle((200, y - 8, 460, y + 34), outline="grey")
        pen.text((210, y), str(rng.randint(1, 9999)), "navy")
    return kind.lower(), labels


def write_prompts(folder: Path, name: str, count: int) -> None:
    """Write NAME.jsonl with its images, and NAME-text.jsonl without. The name is the seed."""
    rng = random.Random(name)
    (folder / name).mkdir(parents=True, exist_ok=True)
    records = []
    for number in range(count):
        picture = Image.new("RGB", (_SIDE, _SIDE), "white")
        pen = ImageDraw.Draw(picture)
        pen.font = ImageFont.load_default(22)
        kind, labels = rng.choice((draw_chart, draw_form))(rng, pen)
        label, other = rng.sample(labels, 2)
        picture.save(folder / name / f"{number}.png")
        ask = rng.choice(_ASKS).format(kind=kind, label=label, other=other)
        prompt = f"A {rng.choice(_READERS)} in {rng.choice(_TOWNS)} sent page {number + 1}. {ask}"
        records.append({"prompt": prompt, "images": [f"{name}/{number}.png"]})
    texts = [{"prompt": record["prompt"]} for record in records]
    for suffix, lines in (("", records), ("-text", texts)):
        text = "".join(f"{json.dumps(line)}\n" for line in lines)
        (folder / f"{name}{suffix}.jsonl").write_text(text)


def write_config(args: argparse.Namespace) -> Path:
    config = {
        "target": {"model": args.model, "image_args": {"size": {"longest_edge": args.edge}}},
        "data": {"row_tokens": 8192},
        # The batch and the context bound the KV cache, as both launches share the GPU.
        "generate": {
            "max_new_tokens": args.tokens,
            "temperature": 0,
            "batch_size": 512,
            "context_tokens": args.context,
        },
        "drafter": {"variant": "dflash2", "num_layers": 3, "block_size": 8},
        "train": {"max_steps": args.steps, "rows_per_step": 1},
        "proof": {"batch_sizes": [1]},
        "mlflow": {"tracking_uri": f"sqlite:///{args.out.absolute()}/mlflow.db"},
    }
    path = args.out / "run.yaml"
    path.write_text(yaml.safe_dump(config))
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="config keys for both launches")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--prompts", type=int, default=4000)
    parser.add_argument("--held-out", type=int, default=128)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--tokens", type=int, default=192, help="the most in a response")
    parser.add_argument("--context", type=int, default=512, help="for a prompt and its response")
    parser.add_argument("--edge", type=int, default=512, help="images are resized to it")
    args = parser.parse_args()
    data = args.out / "data"
    write_prompts(data, "train", args.prompts)
    write_prompts(data, "held-out", args.held_out)
    config = write_config(args)
    subjects = {
        "images": [f"data.prompts={data}/train.jsonl"],
        "text": [f"data.prompts={data}/train-text.jsonl", "proof.max_prompts=0"],
    }
    with ThreadPoolExecutor() as pool:
        launches = [
            pool.submit(launch, config, args.out / name, [*own, *args.overrides])
            for name, own in subjects.items()
        ]
    for each in launches:
        each.result()
    reports = ds_dflash.evaluate(
        config=RunFolder(args.out / "images").config,
        drafter=[str(RunFolder(args.out / name).drafter) for name in subjects],
        prompts=str(data / "held-out.jsonl"),
        max_new_tokens=args.tokens,
        limit=args.held_out,
    )
    assert isinstance(reports, list)
    with_images, text_alone = (report.accepted_length for report in reports)
    print(
        f"Accepted length behind {args.held_out} held-out images: {with_images:.2f} trained with "
        f"images, {text_alone:.2f} on the text alone, or {with_images / text_alone:.2f} times. "
        f"{args.model} on {device_name()}"
    )


if __name__ == "__main__":
    main()
