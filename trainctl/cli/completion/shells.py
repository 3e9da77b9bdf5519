"""Each shell's completion script, and the form in which the shell takes its replies."""

import shlex
from dataclasses import dataclass

from trainctl.cli.completion.words import candidates


@dataclass(frozen=True)
class Shell:
    """A shell's line for its start-up file, and the scripts that add and remove completion."""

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
    """Return the completions of a command line, in the form that the shell inserts.

    Args:
        shell: A key of `SHELLS`.
        line: The command line, up to the cursor.
        replaced: The text that bash will replace. It is only the end of a word that has `=` or a quote in it.
    """
    (*before, word), quoted = _split(line)
    if not before:
        return []
    words = [candidate for candidate in candidates(before[1:], word) if candidate.isprintable()]
    if shell != "bash":
        return words
    kept = 0  # the characters of `word` that bash leaves in place
    if replaced is not None:
        replaced_words, _ = _split(f'"{replaced}' if quoted else replaced)
        kept = len(word) - len(replaced_words[-1])
    if quoted:  # bash closes the quote itself
        return [candidate[kept:] for candidate in words]
    # bash inserts a reply as it is, and a name comes from a file that anyone may have made.
    return [_escaped(candidate[kept:]) + ("" if candidate.endswith(("=", ".", "/")) else " ") for candidate in words]


def _split(line: str) -> tuple[list[str], bool]:
    """Return a line's words, of which the last may be empty, and whether that one is inside an open quote."""
    for closing in ("", "'", '"'):
        try:
            *before, last = shlex.split(line.replace("\\\n", "") + "\0" + closing)
        except ValueError:
            continue
        return [*before, last.removesuffix("\0")], bool(closing)
    return [""], False


def _escaped(text: str) -> str:
    return "".join(char if char.isalnum() or char in "+-_.,/=@:~[]" else f"\\{char}" for char in text)
