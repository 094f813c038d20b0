"""Diagnoses as people and the public sets spell them, and which of them are malignant."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from trt_skin.bundle import DIAGNOSES
from trt_skin.errors import TrtSkinError
from trt_skin.sources.tables import column_key, folded, is_blank
from trt_skin_training.data.samples import Sample

HAM10000_CLASSES = tuple(DIAGNOSES)
BENIGN, MALIGNANT = "benign", "malignant"

# Names that mean the whole of a diagnosis. The last three are in none of HAM10000's classes.
_SYNONYMS = {
    "MEL": "melanoma, malignant melanoma",
    "NV": "nev, nevus, melanocytic nevus, benign nevus, mole",
    "BCC": "basal cell carcinoma, basal cell cancer, basalioma",
    "AKIEC": "ak, ack, actinic keratosis, solar keratosis, solar actinic keratosis, "
    "actinic keratosis intraepithelial carcinoma, actinic keratosis bowen disease",
    "BKL": "sk, sek, seborrheic keratosis, benign keratosis, benign keratosis like lesion, "
    "pigmented benign keratosis",
    "DF": "dermatofibroma",
    "VASC": "vascular, vascular lesion, vascular skin lesion",
    "SCC": "sccka, squamous cell carcinoma",
    BENIGN: "non malignant, not malignant",
    MALIGNANT: "",
}
# Narrower names, as HAM10000 sorts them.
_KINDS = {
    "MEL": "lentigo maligna, lentigo maligna melanoma, "
    "malignant melanocytic proliferation melanoma",
    "AKIEC": "bowen, bowen disease, intraepithelial carcinoma, squamous cell carcinoma in situ, "
    "scc in situ",
    "BKL": "solar lentigo, lichen planus like keratosis, lplk, lichenoid keratosis",
    "VASC": "angioma, hemangioma, cherry angioma, angiokeratoma, pyogenic granuloma",
    "SCC": "keratoacanthoma",
}
# Diagnoses with no class, of which only the malignancy is known.
_OTHERS = {
    False: "ben oth, inf, lentigo, lentigo simplex, ink spot lentigo, melanosis, scar, wart, "
    "verruca, cafe au lait macule, sebaceous hyperplasia",
    True: "mal oth, merkel cell carcinoma, kaposi sarcoma",
}
# Words that narrow a diagnosis without doubting it. Any other, such as "not", leaves it unknown.
_QUALIFIERS = re.compile(
    r"\b(?:^\d+|in situ|invasive|nos|metastasis|metastatic|nodular|superficial|spreading|acral|"
    r"lentiginous|amelanotic|pigmented|cutaneous|blue|clark|combined|compound|congenital|dermal|"
    r"intradermal|junctional|recurrent|reed|spitz|dysplastic|atypical|common|halo|melanocytic|"
    r"(?:less than |more than )?[\d ]+(?:to [\d ]+)?mm)\b"
)
_SPELLINGS = {"naev": "nev", "seborrhoeic": "seborrheic", "haem": "hem", "'s": "", "’s": ""}  # noqa: RUF001
_PLURALS = {"nevi": "nevus", "keratoses": "keratosis", "bowens": "bowen", "moles": "mole"}
_NO_LABEL = ("unlabeled", "unlabelled")
_IS_MALIGNANT = {
    **dict.fromkeys(["MEL", "BCC", "AKIEC", "SCC", MALIGNANT], True),
    **dict.fromkeys(["NV", "BKL", "DF", "VASC", BENIGN], False),
}
_ANSWERS = {
    **dict.fromkeys(["1", "1.0", "1,0", "true", "yes", "y"], True),
    **dict.fromkeys(["0", "0.0", "0,0", "false", "no", "n"], False),
}


def _by_name[T](table: dict[T, str]) -> dict[str, T]:
    return {name: key for key, names in table.items() for name in names.split(", ") if name}


_WHOLE = _by_name(_SYNONYMS) | {code.lower(): code for code in _SYNONYMS}
_ANY = _WHOLE | _by_name(_KINDS)
_OTHER = _by_name(_OTHERS)


@lru_cache(4096)
def diagnosis_of(label: str) -> str | None:
    """The code, such as MEL, that an ordinary spelling stands for."""
    if code := _ANY.get(_plain(label)) or _ANY.get(_unqualified(label)):
        return code
    name, bracket, short = label.partition("(")  # as in "Basal cell carcinoma (BCC)"
    code = _ANY.get(_plain(short)) if bracket else None
    return code if code and code == diagnosis_of(name) else None


def malignancy_of(label: str | None) -> bool | None:
    if not label:
        return None
    code = diagnosis_of(label)
    return _IS_MALIGNANT[code] if code else _OTHER.get(_unqualified(label))


def stated_malignancy(cell: str) -> bool | None:
    """What a cell of the `malignant` column says."""
    return _ANSWERS.get(cell.lower(), malignancy_of(cell))


def class_among(label: str, classes: Sequence[str]) -> str | None:
    """The class of that name or, failing that, the one whose name means the label's diagnosis."""
    if own := [name for name in classes if column_key(name) == column_key(label)]:
        return own[0]
    code = diagnosis_of(label)
    alike = [name for name in classes if code and _WHOLE.get(_plain(name)) == code]
    return alike[0] if len(alike) == 1 else None


def label_for(written: str, classes: Sequence[str]) -> str | None:
    """A label as a bundle with these `classes` has it, or else as the public sets do."""
    if name := class_among(written, classes):
        return name
    if is_blank(written) or written.lower() in _NO_LABEL:
        return None
    return diagnosis_of(written) or written


def malignant_among(
    classes: list[str], named: Sequence[str] = (), samples: Iterable[Sample] = ()
) -> list[str]:
    """The classes that the user named, or else those that are known or stated to be malignant."""
    if named:
        wanted = {name: class_among(name, classes) for name in named}
        if unknown := [name for name in named if not wanted[name] and name.lower() != "none"]:
            raise TrtSkinError(
                f"there is no class '{unknown[0]}': choose from {', '.join(classes)}"
            )
        return [name for name in classes if name in wanted.values()]
    stated = {(s.label, s.malignant) for s in samples if s.malignant is not None}
    malignant = []
    for name in classes:
        answers = {answer for label, answer in stated if label == name}
        answer = answers.pop() if len(answers) == 1 else malignancy_of(name)
        if answer is None:
            raise TrtSkinError(
                f"which of {', '.join(classes)} are malignant? Give --malignant CLASS for each, "
                "or --malignant none"
            )
        if answer:
            malignant.append(name)
    return malignant


def _plain(label: str) -> str:
    text = folded(label)
    for old, new in _SPELLINGS.items():
        text = text.replace(old, new)
    text = re.sub(r"(oma|lesion|proliferation)s\b", r"\1", text.replace("_", " "))
    words = re.findall(r"\w+|[?/]", text)
    return " ".join(_PLURALS.get(word, word) for word in words if word not in ("or", "and"))


def _unqualified(label: str) -> str:
    return " ".join(_QUALIFIERS.sub("", _plain(label[:200])).split())
