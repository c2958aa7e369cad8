"""Respelling an error's options for a Python caller, who passes arguments and not flags."""

import re
from collections.abc import Mapping

from fusecli.base.errors import Choice, FusecliError, hint_from

_OPTION = re.compile(r"--([a-z][a-z-]*[a-z])(?: ([^\s,.;:]+(?:[,.:][^\s,.;:]+)*))?")
_SENTENCE_END = re.compile(r"(?<=\.) ")
_WITH_TEXT = {"mode", "combine", "empty-rows", "mask-stride"}
_NO_VALUES = {"has", "is", "can't", "doesn't", "for", "such"}  # words with which a sentence goes on after an option


class options_as_arguments:
    """A context in which `--heads` becomes `arguments["heads"]`. A hint that needs any other option is dropped."""

    def __init__(self, arguments: Mapping[str, str]) -> None:
        self._arguments = arguments

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if error is None or not isinstance(error, FusecliError):
            return
        ways = [self._spell_choice(choice) for choice in error.choices if self._is_possible(" ".join(choice.flags))]
        sentences = filter(self._is_possible, _SENTENCE_END.split(error.further_hint))
        error.hint = hint_from(ways, _OPTION.sub(self._spell, " ".join(sentences)))
        error.cause = _OPTION.sub(self._spell, error.cause)
        error.args = (error.cause,)

    def _is_possible(self, sentence: str) -> bool:
        return all(name in self._arguments for name in re.findall(r"--([a-z][a-z-]*[a-z])", sentence))

    def _spell_choice(self, choice: Choice) -> str:
        if len(choice.flags) != 2:
            return _OPTION.sub(self._spell, f"{' '.join(choice.flags)} if {choice.condition}")
        feature, _, value = choice.flags[1].rpartition("=")
        keyword = self._keyword(choice.flags[0].removeprefix("--"), value)
        return f"{keyword} for {feature} if {choice.condition}" if feature else f"{keyword} if {choice.condition}"

    def _spell(self, match: re.Match[str]) -> str:
        option, following = match.groups()
        argument = self._arguments.get(option, option)
        if following is None:
            return argument
        if _is_integer(following) or (option in _WITH_TEXT and following not in _NO_VALUES):
            return self._keyword(option, following)
        return f"{argument} {following}"

    def _keyword(self, option: str, value: str) -> str:
        argument = self._arguments.get(option, option)
        return f'{argument}="{value}"' if option in _WITH_TEXT and not _is_integer(value) else f"{argument}={value}"


def _is_integer(text: str) -> bool:
    return text.lstrip("-").isdigit()
