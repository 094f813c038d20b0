"""What the server sends back, which is also its schema in the OpenAPI document."""

import base64
from typing import Any, Literal

from pydantic import BaseModel, Field

from trt_skin.answers.drawing import encode_jpeg
from trt_skin.decode import read_picture
from trt_skin.masks.png import encode_mask
from trt_skin.result import Result

MaskForm = Literal["outline", "png", "none"]
PREVIEW_SIZE = 800


class Answer(BaseModel):
    status: Literal["ok", "unfamiliar", "no_lesion"]
    width: int = Field(description="Of the upright image")
    height: int
    suspicious: bool | None = Field(
        description="Whether `malignant` is at or above `threshold`; null without either"
    )
    threshold: float | None
    label: str | None
    label_name: str | None = Field(description="The label's full name")
    class_names: dict[str, str] = Field(description="Each class's full name")
    probabilities: dict[str, float] = Field(description="By class; empty with no lesion")
    malignant: float | None = Field(description="The malignant classes' summed probability")
    familiarity: float | None = Field(description="Higher is more like the training images")
    measures: dict[str, bool | int | float | None] | None = Field(
        description="Box, area, shape and `touches_edge`"
    )
    outline: list[list[list[int]]] | None = Field(
        description="With mask=outline: a polygon of [x, y] pixels for each region and hole"
    )
    mask: str | None = Field(description="With mask=png: a 0/255 PNG of the same size, in base64")
    preview: str | None = Field(
        description="With preview=true: a small JPEG of the upright image, in base64"
    )


class Problem(BaseModel):
    detail: str = Field(description="The cause and the fix")


def answer_json(result: Result, form: MaskForm, preview: bytes | None) -> str:
    runs, measures = result.runs, result.measures
    assert runs is not None
    fields: dict[str, Any] = {
        "threshold": result.legend.threshold,
        "class_names": result.legend.names,
        "preview": preview and base64.b64encode(preview).decode(),
        "measures": measures and measures._asdict(),
        "outline": [ring.tolist() for ring in runs.outline()] if form == "outline" else None,
        "mask": base64.b64encode(encode_mask(runs)).decode() if form == "png" else None,
    }
    fields |= {name: getattr(result, name) for name in Answer.model_fields if name not in fields}
    return Answer.model_construct(**fields).model_dump_json()


def preview_of(image: bytes) -> bytes:
    """The picture as we decode it. A browser may fail to, or may turn it another way."""
    return encode_jpeg(read_picture(image, longest=PREVIEW_SIZE).pixels, 85)
