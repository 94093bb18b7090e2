"""The text of the script: what it shows, the cut, and a check that needs only torch."""

from __future__ import annotations

import ast
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from speedtrap.core.graphs import Cut, CutSource
from speedtrap.core.secrets import is_secret, without_secrets
from speedtrap.core.text import printable
from speedtrap.reproduce.symptoms import Symptom, Wrongness

FUTURE = "from __future__ import annotations\n\n"
_MAIN = """def check(name, actual, expected, tolerance):
    actual, expected = torch.as_tensor(actual), torch.as_tensor(expected)
    if expected.is_floating_point() or expected.is_complex():
        sizes = expected.detach().abs().double()
        size = sizes[sizes < 1e30].square().mean().sqrt().nan_to_num().item()
    else:
        size = tolerance = 0
    torch.testing.assert_close(
        actual, expected, rtol=tolerance, atol=tolerance * size, equal_nan=True, msg=lambda text: f"{{name}}: {{text}}"
    )


if __name__ == "__main__":
    compiled = torch.compile(function, **COMPILE)
    # Some faults show only once the compiled code has run a few times.
    for make_inputs in CALLS * 4:
        expected, actual = observe(function, make_inputs), observe(compiled, make_inputs)
{more}        for name in expected:
            check(name, actual[name], expected[name], {tolerance})
    print("Compiled and eager agree.")
"""
_CALL_AGAIN = """        copies = {name: torch.as_tensor(value).clone() for name, value in actual.items()}
        later = observe(compiled, make_inputs)
        for name, value in actual.items():
            if name.startswith("output") and torch.is_tensor(value) and value.numel():
                reused = value.data_ptr() == later[name].data_ptr() or not torch.equal(value, copies[name])
                assert not reused, f"{name} is overwritten by the next call"
"""
_EMPTY_CACHE = """import os
import tempfile

cache = tempfile.TemporaryDirectory()
os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache.name

"""
_MAIN_FOR_ERRORS = """if __name__ == "__main__":
    compiled = torch.compile(function, **COMPILE)
    for make_inputs in CALLS * 4:
        observe(compiled, make_inputs)
    print("It compiled and ran.")
"""


def _observing(cut: Cut, source: CutSource, wrongness: Wrongness | None) -> Iterator[str]:
    yield "inputs = make_inputs()"
    modes = ["torch.enable_grad()" if cut.gradients else "torch.no_grad()"]
    yield f"with {', '.join([*modes, f'torch.autocast({source.autocast})'] if source.autocast else modes)}:"
    yield "    outputs = run(*inputs)"
    if cut.gradients:
        yield "loss(outputs).backward()"
    if not wrongness:
        return
    yield 'seen = {f"output[{index}]": value for index, value in enumerate(outputs)}'
    yield 'seen |= {f"input[{index}]": value for index, value in enumerate(inputs)}'
    if wrongness is Wrongness.DTYPE_OR_SHAPE and not cut.gradients:
        yield "return {name: torch.zeros_like(torch.as_tensor(value)) for name, value in seen.items()}"
        return
    if wrongness is Wrongness.VALUES and not cut.gradients:
        yield "return seen"
        return
    yield "tensors = {name: value for name, value in seen.items() if torch.is_tensor(value)}"
    yield "for name, value in tensors.items():"
    if wrongness is Wrongness.SHARING:
        yield "    for other in tensors:"
        yield "        shared = value.untyped_storage().data_ptr() == tensors[other].untyped_storage().data_ptr()"
        yield '        seen[f"whether {name} shares memory with {other}"] = shared'
    else:
        yield '    seen[f"{name}.requires_grad"] = value.requires_grad'
    if cut.gradients:
        yield '    if name.startswith("input") and value.is_leaf and value.requires_grad:'
        yield '        seen[f"gradient of {name}"] = torch.zeros_like(value) if value.grad is None else value.grad'
        if wrongness is Wrongness.ABSENT_GRADIENT:
            yield '        seen[f"whether {name}.grad is None"] = value.grad is None'
    yield "return seen"


def with_variables(text: str, variables: Mapping[str, str]) -> str:
    """They are set before torch is imported."""
    future = FUTURE if text.startswith(FUTURE) else ""
    setting = f"import os\n\nos.environ.update({dict(variables)!r})\n\n" if variables else ""
    return future + setting + text.removeprefix(future).removeprefix("import os\n" if variables else "")


def script_text(cut: Cut, source: CutSource, symptom: Symptom) -> str:
    setting, text = _EMPTY_CACHE if cut.cached else "", source.text
    if cut.workload_file:
        file = Path(cut.workload_file)
        setting += f"import sys\n\nsys.path.insert(0, {str(file.parent)!r})\nimport {file.stem}\n\n"
    compares_values = symptom.wrongness and (cut.gradients or symptom.wrongness is not Wrongness.DTYPE_OR_SHAPE)
    if cut.graph.backend == "inductor" and compares_values and source.draws_random_numbers:
        text += "# Inductor's own random numbers differ from eager's by design.\n"
        text += "torch._inductor.config.fallback_random = True\n"
    body = textwrap.indent("\n".join(_observing(cut, source, symptom.wrongness)), "    ")
    tolerance = f"{source.tolerance:g}"
    if cut.gradients:
        tolerance = f'{source.gradient_tolerance:g} if name.startswith("gradient") else {tolerance}'
    more = _CALL_AGAIN if symptom.wrongness is Wrongness.OVERWRITTEN else ""
    main = _MAIN.format(more=more, tolerance=tolerance) if symptom.wrongness else _MAIN_FOR_ERRORS
    return f"{setting}{text}\n\ndef observe(run, make_inputs):\n{body}\n\n\n{main}"


def scrubbed(text: str) -> str:
    """Without the secrets of the shell, or the texts that the script itself gives a secret's name."""
    for name, literal in re.findall(r"""(\w+)'?(?:\]? = |: |=)('[^'\\\n]*')""", text):
        if is_secret(name, literal[1:-1]):
            text = text.replace(literal, f"'[{name}]'")
    return without_secrets(text)


def paths_in(text: str) -> list[str]:
    constants = (node.value for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Constant))
    return sorted({value for value in constants if isinstance(value, str) and re.match(r"~?/[^/\s]+/", value)})


def with_header(text: str, sentences: Sequence[str]) -> str:
    """As comments, which no text of a user's can break out of."""
    lines = (line for sentence in sentences for line in textwrap.wrap(" ".join(printable(sentence).split()), 116))
    return "".join(f"# {line}\n" for line in lines) + "\n" + text
