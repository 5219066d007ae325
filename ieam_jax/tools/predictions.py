"""Predictions as CSV, TSV or JSON Lines, written incrementally."""

import csv
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import IO, TYPE_CHECKING

from ieam_jax.utils import files

if TYPE_CHECKING:
    from ieam_jax.predictor import Prediction

EXTENSIONS = (".csv", ".tsv", ".jsonl")

_BOOLEANS = {True: "true", False: "false", None: ""}
_HEADER = re.compile(
    r"path,label,score(,label_\d+,score_\d+)*(,attributes)?(,probability,is_unknown)?"
)
_JSON_ROW = re.compile(
    r'\{"path": .*, "label": .*, "score": .*, "top": \[.*\](, "probability": .*)?\}'
)


def is_predictions_file(path: Path) -> bool:
    first_line = files.read_prefix(path, 2**22).decode(errors="replace").partition("\n")[0]
    return bool(_HEADER.fullmatch(first_line.replace("\t", ",")) or _JSON_ROW.fullmatch(first_line))


def write_predictions(
    predictions: Iterable["Prediction"], file: IO[str], extension: str, has_attributes: bool
) -> None:
    writer = csv.writer(file, delimiter="\t" if extension == ".tsv" else ",", lineterminator="\n")
    for index, prediction in enumerate(predictions):
        top = [{"label": label, "score": round(score, 6)} for label, score in prediction.top]
        row: dict[str, object] = {"path": prediction.path, **top[0], "label": prediction.label}
        probability = prediction.probability and round(prediction.probability, 4)
        if extension == ".jsonl":
            row |= {"top": top} | ({"attributes": prediction.attributes} if has_attributes else {})
            row |= {"probability": probability, "is_unknown": prediction.is_unknown}
            print(json.dumps(row, ensure_ascii=False), file=file)
            continue
        for rank, entry in enumerate(top[1:], start=2):
            row |= {f"{name}_{rank}": value for name, value in entry.items()}
        if has_attributes:
            row["attributes"] = "; ".join(prediction.attributes)
        row |= {"probability": probability, "is_unknown": _BOOLEANS[prediction.is_unknown]}
        if not index:
            writer.writerow(row)
        cells = row.values()
        writer.writerow(files.escape_csv_formula(x) if isinstance(x, str) else x for x in cells)
