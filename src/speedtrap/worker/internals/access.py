"""Reaches a private API so that one that has moved costs a metric, and not the cell."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

_P = ParamSpec("_P")
_T = TypeVar("_T")


def may_move(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Turns the error of an API that has moved into the one that makes a metric read "not measured"."""

    @functools.wraps(function)
    def guarded(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        try:
            return function(*args, **kwargs)
        except (AttributeError, ImportError) as error:
            raise NotImplementedError(f"torch {torch.__version__} has moved a private API: {error}") from error

    return guarded


def torch_module(name: str) -> Any:
    return importlib.import_module(f"torch.{name}")


@may_move
def never_compiled(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Dynamo leaves its frames alone, and still traces through it, so that it breaks no graph."""
    torch_module("_dynamo.eval_frame").skip_code(function.__code__)
    return function
