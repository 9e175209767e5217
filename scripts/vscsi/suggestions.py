"""What to say of a command that does not exist. A suggestion only ever mends spelling."""

from collections.abc import Collection

from . import spdk_only


def shortenings(word: str) -> set[str]:
    """Two words share one if a letter was added, dropped, changed or moved."""
    return {word, *(word[:i] + word[i + 1 :] for i in range(len(word)))}


def is_misspelling(typed: str, command: str, real_words: set[str]) -> bool:
    """Methods differ by little (`get`, `set`; `nbd`, `rbd`), so a real word is taken as meant."""
    if typed.replace("_", "").rstrip("s") == command.replace("_", "").rstrip("s"):
        return True
    words, wanted = typed.split("_"), command.split("_")
    return len(words) == len(wanted) and all(
        word == other or (word not in real_words and shortenings(word) & shortenings(other))
        for word, other in zip(words, wanted, strict=True)
    )


def explain_unknown(name: str, commands: Collection[str]) -> str:
    spdks = spdk_only.NAMES.split()
    if name in spdks:
        return f"vscsid does not have SPDK's {name}. --help lists what it has."
    real_words = {word for command in (*commands, *spdks) for word in command.split("_")}
    typed = name.lower().replace("-", "_")
    meant = [command for command in commands if is_misspelling(typed, command, real_words)]
    hint = f"Did you mean {meant[0]}?" if len(meant) == 1 else "--help lists them."
    return f"There is no command '{name}'. {hint}"
