"""The command line's grammar and help."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ieam_jax.cli import commands
from ieam_jax.errors import UserError, suggest_name
from ieam_jax.tools.tables import markup

_OVERRIDE = "--config."
_WITHOUT_OVERRIDES = (
    commands.attention,
    commands.attributes,
    commands.export,
    commands.extend,
    commands.predict,
    commands.table,
)


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """Returns the flags, with the command as `run` and `--config.FIELD` values as `overrides`."""
    parser, names = _create_parser()
    argv, overrides = _extract_overrides(argv)
    if argv and not argv[0].startswith("-"):
        if argv[0] not in names:
            raise UserError(f"There is no command '{argv[0]}'.{suggest_name(argv[0], names)}")
    elif argv and argv[0] not in ("-h", "--help"):
        argv = ["train", *argv]
    args = parser.parse_args(argv or ["train"], argparse.Namespace(overrides=overrides))
    if overrides and args.run in _WITHOUT_OVERRIDES:
        raise UserError(f"{args.run.__name__} takes no {_OVERRIDE}FIELD flags.")
    return args


def _extract_overrides(argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    rest, overrides = [], {}
    arguments = iter(argv)
    for argument in arguments:
        if not argument.startswith(_OVERRIDE):
            rest.append(argument)
            continue
        field, equals, value = argument.removeprefix(_OVERRIDE).partition("=")
        if not equals and (value := next(arguments, "--")).startswith("--"):
            raise UserError(f"{argument} needs a value, as in {argument}=VALUE.")
        overrides[field] = value
    return rest, overrides


def _create_parser() -> tuple[argparse.ArgumentParser, list[str]]:
    parser = argparse.ArgumentParser(
        prog="ieam-jax",
        description="Zero-shot and few-shot image recognition. Without a command, it trains.",
        epilog="example: ieam-jax --config demo",
    )
    subparsers = parser.add_subparsers(title="commands", required=True)

    def add_command(run: Callable, summary: str, example: str) -> argparse.ArgumentParser:
        fields = f"{_OVERRIDE}FIELD=VALUE sets a config field.\n\n" * (
            run not in _WITHOUT_OVERRIDES
        )
        subparser = subparsers.add_parser(
            run.__name__,
            help=summary,
            description=summary,
            epilog=f"{fields}example:\n  ieam-jax {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        subparser.set_defaults(run=run)
        return subparser

    config: dict[str, Any] = {
        "metavar": "CONFIG[:RECIPE]",
        "help": "a config file or a shipped config's name, and a recipe such as frozen",
    }

    train = add_command(
        commands.train,
        "Prepare, train and evaluate. The same command again resumes.",
        "train --config cub:released --workdir runs/cub --config.train.epochs=3",
    )
    train.add_argument("--config", required=True, **config)
    train.add_argument(
        "--workdir", help="the run's directory (default: under runs/, by the config)"
    )
    multihost = train.add_argument_group("several hosts")
    multihost.add_argument(
        "--coordinator", help="auto on a TPU pod or under Slurm, or the first host's ADDRESS:PORT"
    )
    multihost.add_argument("--host-count", type=int, help="with an address")
    multihost.add_argument("--host-index", type=int, help="with an address; counts from 0")

    prepare = add_command(
        commands.prepare,
        "Download, check and store a config's data under TFDS_DATA_DIR.",
        "prepare --config cub --config.data.source=CUB_200_2011.tgz --config.data.splits=xlsa17",
    )
    prepare.add_argument("--config", required=True, **config)

    port = add_command(
        commands.port,
        "Convert timm weights and cache them under IEAM_JAX_CACHE.",
        "port vit_small_patch14_dinov2.lvd142m",
    ).add_mutually_exclusive_group(required=True)
    port.add_argument("backbone", nargs="?", help="a timm name or a safetensors file")
    port.add_argument("--config", **config)

    evaluate = add_command(
        commands.evaluate,
        "Test a finished run again. Few-shot runs take another head, ways or shots.",
        "evaluate --workdir runs/few --config.head.kind=prototypes --config.test.shots=1,5,10",
    )
    evaluate.add_argument("--workdir", help="the run's directory")
    evaluate.add_argument("--config", **config)
    evaluate.add_argument(
        "--images",
        type=Path,
        metavar="SOURCE",
        help="score the final model on your labelled images",
    )

    def add_registration_flag(subparser: argparse.ArgumentParser) -> None:
        summary = "the config file that registers the model's backbone or head, if it is your own"
        subparser.add_argument("--config", metavar="FILE", help=summary)

    def add_predictor_flags(subparser: argparse.ArgumentParser, has_only: bool = True) -> None:
        subparser.add_argument("--workdir", help="a run's directory, or its model/")
        subparser.add_argument(
            "--class-names",
            type=Path,
            metavar="FILE",
            help="add classes in words, one per line; --workdir is then optional",
        )
        subparser.add_argument("--model", help="for --class-names: a CLIP or SigLIP model")
        subparser.add_argument(
            "--prompt", action="append", help="for --class-names: as 'a photo of a {}.', repeatable"
        )
        subparser.add_argument("--classes", type=Path, help="add classes by an attribute table")
        subparser.add_argument(
            "--support", type=Path, help="add classes by directories of examples"
        )
        subparser.set_defaults(only=False)
        if has_only:
            subparser.add_argument("--only", action="store_true", help="predict only those classes")
        add_registration_flag(subparser)

    predict = add_command(
        commands.predict,
        "Label images with a finished run's model, or by class names.",
        "predict --workdir runs/cub --output labels.csv photo.jpg directory/",
    )
    predict.add_argument("images", nargs="+", type=Path, help="files and directories")
    add_predictor_flags(predict)
    predict.add_argument("--top-k", type=int, default=3, help="default: %(default)s")
    predict.add_argument(
        "--output",
        type=Path,
        help="a .csv, .tsv or .jsonl file, or an .html gallery (default: CSV on standard output)",
    )
    predict.add_argument("--adapt", action="store_true", help="adapt to the images of this call")
    predict.add_argument(
        "--reject-unknown", action="store_true", help="give no label to an image of no known class"
    )

    extend = add_command(
        commands.extend,
        "Save a model with added classes or examples as a new model directory.",
        "extend --workdir runs/mine --support more_photos --output extended",
    )
    add_predictor_flags(extend, has_only=False)
    extend.add_argument("--output", type=Path, required=True, help="a new directory")

    encoder_help = "the config whose backbone gives the features (default: custom_fewshot)"
    encoder_config: dict[str, Any] = config | {"help": encoder_help}
    embed = add_command(
        commands.embed,
        "Write the features of some images to a file.",
        "embed photos --output features.npz",
    )
    embed.add_argument("images", nargs="+", type=Path, help="files and directories")
    embed.add_argument("--output", type=Path, required=True, help="an .npz file")
    embed.add_argument("--config", **encoder_config)
    embed.add_argument("--workdir", help="use this run's network instead")

    audit = add_command(
        commands.audit,
        "List likely label errors, duplicates and outliers, worst first.",
        "audit photos --output issues.csv",
    )
    audit.add_argument("source", type=Path, help="labelled images, as data.source takes them")
    audit.add_argument(
        "--output", type=Path, help="a .csv or .tsv file (default: CSV on standard output)"
    )
    audit.add_argument("--class-depth", type=int, help="as data.class_depth")
    audit.add_argument("--config", **encoder_config)

    export = add_command(
        commands.export,
        "Write a run's model for ONNX Runtime and jax.export, and its backbone for timm.",
        "export --workdir runs/cub --output exported",
    )
    add_predictor_flags(export)
    export.add_argument("--output", type=Path, help="a directory (default: export/ in the run's)")

    attributes = add_command(
        commands.attributes,
        "Write a blank attribute table for a directory of class directories.",
        "attributes photos --output attributes.xlsx",
    )
    attributes.add_argument("source", type=Path, help="it holds a directory of images per class")
    attributes.add_argument("--class-depth", type=int, help="as data.class_depth")
    attributes.add_argument(
        "--output",
        type=Path,
        default=Path("attributes.csv"),
        help="a .csv, .tsv or .xlsx file (default: %(default)s)",
    )

    attention = add_command(
        commands.attention,
        "Draw where one or two runs attend in some images.",
        "attention --workdir runs/plain --workdir runs/rotated --output figure.png bird.jpg",
    )
    attention.add_argument("images", nargs="*", type=Path, help="default: four test images")
    attention.add_argument("--workdir", action="append", required=True, help="once or twice")
    attention.add_argument(
        "--kind", default="auto", help="attention, or support for the predicted class"
    )
    add_registration_flag(attention)
    attention.add_argument(
        "--output", type=Path, default=Path("attention.png"), help="default: %(default)s"
    )

    sweep = add_command(
        commands.sweep,
        "Run a grid of configs and seeds. The same command again resumes.",
        "sweep zero_shot_table2 --data cub --config.train.epochs=3 --dry-run",
    )
    sweep.add_argument("name", help="a TOML file or a shipped sweep's name")
    sweep.add_argument("--workdir", help="the directory for all runs (default: runs/NAME)")
    sweep.add_argument("--data", help="keep only the runs on this data set")
    sweep.add_argument(
        "--seeds", type=int, nargs="+", default=(), help="repeat each run with these"
    )
    sweep.add_argument("--dry-run", action="store_true", help="list the runs, with their indices")
    sweep.add_argument("--index", type=int, help="take only this run, counting from 0")

    table = add_command(
        commands.table,
        "Gather finished runs into a table, beside the published figures.",
        "table runs/zero_shot_table2 --output table2.tex",
    )
    table.add_argument(
        "directories", nargs="+", type=Path, help="runs, or directories that hold runs"
    )
    table.add_argument("--output", type=Path, help="a file, instead of standard output")
    table.add_argument("--format", choices=markup.BY_NAME, help="default: by --output's extension")

    scale = add_command(
        commands.scale,
        "Time a config's train step over devices, batches, backbones, precisions and strategies.",
        "scale --config cub --devices 1 2 4 8 --strategies pmap fsdp --output scaling",
    )
    scale.add_argument("--config", required=True, **config)
    scale.add_argument("--output", type=Path, default=Path("scaling"), help="default: %(default)s")
    scale.add_argument("--devices", type=int, nargs="+", default=(), help="default: 1, 2, 4, ...")
    scale.add_argument(
        "--batch-sizes", type=int, nargs="+", default=(), help="default: the config's"
    )
    for name in "backbones", "precisions", "strategies":
        scale.add_argument(f"--{name}", nargs="+", default=(), help="default: the config's")
    modes = ("strong", "weak")
    scale.add_argument("--modes", nargs="+", choices=modes, default=modes, help="default: both")
    scale.add_argument(
        "--steps", type=int, default=10, help="timed per point (default: 10); 0 only compiles"
    )
    scale.add_argument(
        "--link-gbs", type=float, default=50, help="GB/s per device, to project with (default: 50)"
    )
    scale.add_argument("--peak-tflops", type=float, help="per device (default: a timed matmul)")

    for subparser in predict, embed, audit, export, attention, table, scale:
        summary = "replace a file that is not this command's earlier output"
        subparser.add_argument("--force", action="store_true", help=summary)

    return parser, list(subparsers.choices)
