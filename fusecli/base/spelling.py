"""Respelling an error's options for a Python caller, who passes arguments and not flags."""

import re
from collections.abc import Mapping

from fusecli.base.errors import FusecliError

_OPTION = re.compile(r"--([a-z][a-z-]*[a-z])(?: ([^\s,.;:]+(?:[,.:][^\s,.;:]+)*))?")
_SENTENCE_END = re.compile(r"(?<=\.) ")
_WITH_TEXT = {"mode", "combine", "empty-rows"}


class options_as_arguments:
    """A context in which `--heads` becomes `arguments["heads"]`. A hint that needs any other option is dropped."""

    def __init__(self, arguments: Mapping[str, str]) -> None:
        self._arguments = arguments

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if error is not None and isinstance(error, FusecliError):
            possible = [sentence for sentence in _SENTENCE_END.split(error.hint) if self._is_possible(sentence)]
            error.cause, error.hint = (_OPTION.sub(self._spell, text) for text in (error.cause, " ".join(possible)))
            error.args = (error.cause,)

    def _is_possible(self, sentence: str) -> bool:
        return all(name in self._arguments for name in re.findall(r"--([a-z][a-z-]*[a-z])", sentence))

    def _spell(self, option: re.Match[str]) -> str:
        argument, following = self._arguments.get(option[1], option[1]), option[2]
        if following is None:
            return argument
        if option[1] in _WITH_TEXT:
            return f'{argument}="{following}"'
        return f"{argument}={following}" if following.lstrip("-").isdigit() else f"{argument} {following}"
