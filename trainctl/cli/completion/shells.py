"""What each shell needs to ask for completions, and the form in which it takes them."""

import shlex
from dataclasses import dataclass

from trainctl.cli.completion.words import candidates


@dataclass(frozen=True)
class Shell:
    usage: str
    install: str
    uninstall: str


# Each set-up calls the program as typed, so it follows whichever environment is active. With no reply, the shell
# completes file names. The one for bash keeps to bash 3.2, which macOS has.
_BASH = r"""_trainctl() {
    local reply program=${1/#\~\//$HOME/}
    COMPREPLY=()
    while IFS= read -r reply; do
        COMPREPLY+=("$reply")
    done < <(COMP_LINE=${COMP_LINE:0:COMP_POINT} COMP_WORD=$2 "$program" -sc query=bash 2>/dev/null)
}
complete -o default -o nospace -F _trainctl trainctl"""

_ZSH = r"""_trainctl() {
    local line="${words[1,CURRENT-1]} $compstate[quote]$PREFIX"
    local -a replies=(${(f)"$(COMP_LINE=$line ${(Q)~words[1]} -sc query=zsh 2>/dev/null)"})
    if (( $#replies )); then
        compadd -S '' -- ${(M)replies:#*[=./]}
        compadd -- ${replies:#*[=./]}
    else
        compset -P 1 '*='
        _files
    fi
}
(( $+functions[compdef] )) || { autoload -Uz compinit && compinit -i }
compdef _trainctl trainctl"""

_FISH = r"""function __trainctl_ask
    set -l program (commandline -opc)[1]
    set -g __trainctl_replies (COMP_LINE=(commandline -pc | string collect) $program -sc query=fish 2>/dev/null)
    set -q __trainctl_replies[1]
end
complete -c trainctl -e
complete -c trainctl -n __trainctl_ask -f -a '$__trainctl_replies'"""

SHELLS = {
    "bash": Shell('eval "$(trainctl -sc install=bash)"', _BASH, "complete -r trainctl"),
    "zsh": Shell('eval "$(trainctl -sc install=zsh)"', _ZSH, "compdef -d trainctl"),
    "fish": Shell("trainctl -sc install=fish | source", _FISH, "complete -c trainctl -e"),
}


def replies(shell: str, line: str, replaced: str | None = None) -> list[str]:
    """For `line`, which ends at the cursor. bash replaces only the end of a word, after `=` or a quote: `replaced`."""
    (*before, word), quoted = _split(line)
    found = [each for each in candidates(before[1:], word) if each.isprintable()] if before else []
    if shell != "bash":
        return found
    kept = len(word) - len(word if replaced is None else _split(f'"{replaced}' if quoted else replaced)[0][-1])
    if quoted:  # bash closes the quote itself
        return [each[kept:] for each in found]
    # bash inserts a reply as it is, and a name comes from a file that anyone may have made.
    return [_escaped(each[kept:]) + ("" if each.endswith(("=", ".", "/")) else " ") for each in found]


def _split(line: str) -> tuple[list[str], bool]:
    """The words, of which the last may be empty, and whether that one is inside an open quote."""
    for closing in ("", "'", '"'):
        try:
            *before, last = shlex.split(line.replace("\\\n", "") + "\0" + closing)
        except ValueError:
            continue
        return [*before, last.removesuffix("\0")], bool(closing)
    return [""], False


def _escaped(text: str) -> str:
    return "".join(each if each.isalnum() or each in "+-_.,/=@:~[]" else f"\\{each}" for each in text)
