"""The commands. Each calls one function and prints what it returns.

They import the engine only when they run, so that mistakes in flags are reported at once.
"""

import argparse
import collections
import contextlib
import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import ieam_jax
from ieam_jax import config as configs
from ieam_jax.config.schema import Config
from ieam_jax.config.validation import validate_config
from ieam_jax.errors import UserError
from ieam_jax.evaluation.summaries import describe_names, describe_results, describe_scores
from ieam_jax.runs.directory import RunDirectory
from ieam_jax.runs.naming import get_default_path
from ieam_jax.tools import predictions
from ieam_jax.tools import sweep as sweeps
from ieam_jax.tools.outputs import check_output_file, list_run_inputs
from ieam_jax.tools.tables import markup, rows
from ieam_jax.utils import console, files
from ieam_jax.utils.console import logger

if TYPE_CHECKING:
    from ieam_jax.predictor import Predictor


def train(args: argparse.Namespace) -> None:
    config = _load_config(args)
    if args.coordinator:
        from ieam_jax import hosts

        hosts.join(args.coordinator, args.host_count, args.host_index)
    elif (args.host_count, args.host_index) != (None, None):
        raise UserError("--host-count and --host-index need --coordinator.")
    _print_lines(describe_results(ieam_jax.train(config, args.workdir)))


def prepare(args: argparse.Namespace) -> None:
    config = _load_config(args)
    from ieam_jax.runs.preparation import prepare_dataset

    records = prepare_dataset(config).records
    print(getattr(records, "directory", "The data is ready."))


def port(args: argparse.Namespace) -> None:
    name = args.backbone or _load_config(args).model.backbone
    from ieam_jax.weights import pretrained

    print(pretrained.port(name).directory)


def evaluate(args: argparse.Namespace) -> None:
    if not (args.workdir or args.config):
        raise UserError("evaluate needs --workdir or --config.")
    _register_components(args)
    workdir, overrides = (args.workdir, args.overrides) if args.workdir else _find_run(args)
    describe = describe_scores if args.images else describe_results
    _print_lines(describe(ieam_jax.evaluate(workdir, overrides, images=args.images)))


def predict(args: argparse.Namespace) -> None:
    from ieam_jax.data import inputs
    from ieam_jax.predictor import UNCALIBRATED_ADVICE

    paths = [*args.images, *filter(None, (args.classes, args.support, args.class_names))]
    inputs.check_paths_exist(paths)
    is_own_output = predictions.is_predictions_file
    if is_gallery := args.output and args.output.suffix.lower() == ".html":
        from ieam_jax.tools.report import gallery

        is_own_output = gallery.is_gallery
    if args.output:
        extensions = (*predictions.EXTENSIONS, ".html")
        _check_output(args, is_own_output, extensions, [*paths, *_list_model_inputs(args)])
    predictor, unreadable = _load_predictor(args), []
    if not (predictor.classifier.calibration or args.reject_unknown):
        logger.info(f"This model gives no probability or is_unknown. {UNCALIBRATED_ADVICE}")
    results = predictor.stream(
        args.images,
        args.top_k,
        lambda path, reason: unreadable.append(f"{path} ({reason})"),
        adapt=args.adapt,
        reject_unknown=args.reject_unknown,
    )
    if args.output:
        results = console.create_progress_bar("predict", iterable=results, unit=" images", delay=2)
    if is_gallery:
        gallery.write_gallery(results, args.output, predictor.classifier.backbone.decoding_version)
    else:
        with _open_output(args.output) as (file, extension):
            has_attributes = bool(predictor.classifier.evidence_names)
            predictions.write_predictions(results, file, extension, has_attributes)
    _raise_unreadable("labelled", unreadable)


def extend(args: argparse.Namespace) -> None:
    from ieam_jax.predictor import check_new_directory

    if not (args.classes or args.support or args.class_names):
        raise UserError("extend needs --classes, --support or --class-names.")
    check_new_directory(args.output)
    _load_predictor(args).save(args.output)
    print(args.output)


def embed(args: argparse.Namespace) -> None:
    from ieam_jax.data import inputs
    from ieam_jax.data.image_sources import ImageList
    from ieam_jax.runs.encoding import DEFAULT_CONFIG, Encoder
    from ieam_jax.tools import embeddings

    inputs.check_paths_exist(args.images)
    _check_output(args, embeddings.is_feature_file, embeddings.EXTENSIONS, args.images)
    encode: Callable[[ImageList], Any]
    if args.workdir:
        if args.overrides:
            raise UserError("embed takes --workdir or --config.FIELD flags, and not both.")
        _register_components(args)
        predictor = ieam_jax.load(args.workdir)
        encode = lambda images: predictor.compute_outputs(images.items)  # noqa: E731
    else:
        encode = Encoder.from_spec(args.config or DEFAULT_CONFIG, args.overrides).encode
    listed = list(inputs.iterate_images(args.images))
    is_readable = ImageList(listed).find_readable()
    if paths := list(itertools.compress(listed, is_readable)):
        embeddings.write_features(args.output, paths, encode(ImageList(paths)))
        print(args.output)
    _raise_unreadable("embedded", list(map(str, itertools.compress(listed, ~is_readable))))


def audit(args: argparse.Namespace) -> None:
    from ieam_jax.data import inputs
    from ieam_jax.runs.encoding import DEFAULT_CONFIG, Encoder
    from ieam_jax.tools import audit

    inputs.check_paths_exist([args.source])
    if args.output:
        _check_output(args, audit.is_audit_table, audit.EXTENSIONS, [args.source])
    encoder = Encoder.from_spec(args.config or DEFAULT_CONFIG, args.overrides)
    findings = audit.audit_source(args.source, encoder, args.class_depth)
    with _open_output(args.output) as (file, extension):
        audit.write_table(findings, file, extension)
    counts = collections.Counter(row[1] for row in findings)
    logger.info(f"Found {', '.join(f'{n:,} {x}' for x, n in counts.items()) or 'no issues'}.")


def export(args: argparse.Namespace) -> None:
    from ieam_jax.tools import export

    if not (args.output or args.workdir):
        raise UserError("With --class-names, export needs --output.")
    output = args.output or RunDirectory(args.workdir).path / "export"
    export.check_output_directory(output, _list_model_inputs(args), force=args.force)
    export.write_export(_load_predictor(args), output)
    print(output)


def attributes(args: argparse.Namespace) -> None:
    from ieam_jax.data import attributes, listing

    class_names = listing.read_listing(args.source, "The source", args.class_depth).class_names
    attributes.write_blank_table(class_names, args.output)
    logger.info("Name the attributes, fill in the cells, and add a row for each unseen class.")
    print(args.output)


def attention(args: argparse.Namespace) -> None:
    _register_components(args)
    ieam_jax.attention(args.workdir, args.images, args.output, kind=args.kind, force=args.force)
    print(args.output)


def sweep(args: argparse.Namespace) -> None:
    jobs = dict(
        enumerate(sweeps.list_jobs(args.name, args.workdir, args.overrides, args.data, args.seeds))
    )
    if args.index is not None:
        if args.index not in jobs:
            raise UserError(f"--index must be 0 to {len(jobs) - 1}, not {args.index}.")
        jobs = {args.index: jobs[args.index]}
    if args.dry_run:
        for index, job in jobs.items():
            print(f"{index}\t{job.state}\t{job.directory.path.name}\t{job.label}")
        return
    sweeps.run_jobs(list(jobs.values()))
    print(_format_table([job.directory.path for job in jobs.values()], "markdown"), end="")


def scale(args: argparse.Namespace) -> None:
    config = _load_config(args)
    from ieam_jax.tools.scaling import study

    plan = study.Plan(**{x.name: getattr(args, x.name) for x in dataclasses.fields(study.Plan)})
    print(
        study.format_summary(study.run_study(config, args.output, plan, force=args.force)), end=""
    )


def table(args: argparse.Namespace) -> None:
    extension = args.output.suffix.lower() if args.output else ".md"
    if not (kind := args.format or markup.BY_EXTENSION.get(extension)):
        raise UserError(f"End --output in {', '.join(markup.BY_EXTENSION)}, or give a --format.")
    text = _format_table(args.directories, kind)
    if not args.output:
        print(text, end="")
        return
    workdirs = (path for x in args.directories for path in rows.find_run_directories(x))
    is_own_output = functools.partial(markup.is_table_of, first_columns=rows.FIRST_COLUMNS)
    _check_output(args, is_own_output, (), list_run_inputs(workdirs))
    files.write_text(args.output, text)


def _check_output(
    args: argparse.Namespace,
    is_own_output: Callable[[Path], bool],
    extensions: Collection[str],
    inputs: Iterable[Path],
) -> None:
    path = args.output
    check_output_file(path, is_own_output, extensions=extensions, inputs=inputs, force=args.force)
    if not path.parent.is_dir():
        raise UserError(f"--output must be in a directory that exists, unlike {path}.")


def _format_table(directories: list[Path], kind: str) -> str:
    return markup.BY_NAME[kind](list(map(rows.create_row, rows.collect_runs(directories))))


def _load_config(args: argparse.Namespace) -> Config:
    return validate_config(configs.load(args.config, args.overrides))


def _register_components(args: argparse.Namespace) -> None:
    if args.config:
        configs.load(args.config)


def _list_model_inputs(args: argparse.Namespace) -> Iterable[Path]:
    return list_run_inputs([args.workdir] if args.workdir else [])


def _load_predictor(args: argparse.Namespace) -> "Predictor":
    """With --only, the candidates are the classes of all the flags that add some."""
    from ieam_jax.names.joint import JointClassifier

    if not (args.workdir or args.class_names):
        raise UserError("Give a run as --workdir, or classes in words as --class-names.")
    if args.only and not (args.classes or args.support or args.class_names):
        raise UserError("--only needs --classes, --support or --class-names.")
    if (args.model or args.prompt) and not args.class_names:
        raise UserError("--model and --prompt need --class-names.")
    _register_components(args)
    names, only = (args.class_names, args.model, args.prompt), args.only and not args.class_names
    predictor = ieam_jax.load(args.workdir) if args.workdir else ieam_jax.from_class_names(*names)
    if args.workdir and args.class_names:
        predictor = predictor.with_class_names(*names, only=args.only)
    if args.classes:
        predictor = predictor.with_classes(args.classes, only=only)
    if args.support:
        predictor = predictor.with_support(args.support, only=only and not args.classes)
    if args.class_names and isinstance(predictor.classifier, JointClassifier):
        logger.info(" ".join(describe_names(predictor.classifier.summarize())))
    elif args.class_names:
        logger.info("With names alone, the probabilities are not calibrated on your images.")
    return predictor


def _find_run(args: argparse.Namespace) -> tuple[Path, dict[str, str]]:
    """The default directory that was trained with most of the flags, and the remaining flags."""
    config = _load_config(args)
    evaluable = list(filter(config.is_evaluable, args.overrides))
    for count in range(len(evaluable) + 1):
        matches = {}
        for names in itertools.combinations(evaluable, count):
            trained = {name: x for name, x in args.overrides.items() if name not in names}
            workdir = get_default_path(validate_config(configs.load(args.config, trained)))
            if workdir.exists():
                matches[workdir] = {name: args.overrides[name] for name in names}
        if len(matches) > 1:
            raise UserError(
                f"The flags fit {' and '.join(map(str, matches))}. Give one as --workdir."
            )
        if matches:
            return matches.popitem()
    return get_default_path(config), {}


def _print_lines(lines: Iterable[str]) -> None:
    print(*lines, sep="\n")


@contextlib.contextmanager
def _open_output(path: Path | None) -> Iterator[tuple[IO[str], str]]:
    """A text file that appears only when it is complete, or standard output, and its extension."""
    if not path:
        yield sys.stdout, ".csv"
        return
    with (
        files.atomic_file(path) as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        yield file, path.suffix.lower()


def _raise_unreadable(verb: str, unreadable: list[str]) -> None:
    if unreadable:
        summary = f"All images were {verb} but these, which are not readable:"
        raise UserError("\n  ".join([summary, *unreadable]))
