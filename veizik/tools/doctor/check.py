"""Defines the result of one of `veizik doctor`'s checks."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Check:
    name: str
    verdict: Literal["pass", "warning", "failure"]
    detail: str
    remedy: str = ""
