"""Writes installed programs' man pages and bash completion from their --help: PREFIX PROGRAM..."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from vscsi.syntax import Command, load_groups

CLIENT = "vscsi-rpc"
MAX_TERM_INDENT = 6  # a line that is indented further continues the entry above it

COMPLETION = """\
{function}() {{
	local word words='{words}'
	for word in "${{COMP_WORDS[@]:1:COMP_CWORD-1}}"; do
		case $word in
{cases}		esac
	done
	local hidden='-*'
	[[ $2 != -* ]] || hidden=
	mapfile -t COMPREPLY < <(compgen -W "$words" -X "$hidden" -- "$2")
}}
complete -o default -F {function} {program}
"""


def roff(text: str) -> str:
    return "\\&" + text.replace("\\", "\\e").replace("-", "\\-").replace("'", "\\(aq")


def split_usage(text: str) -> tuple[list[str], list[str]]:
    """The lines of the synopsis, and the rest."""
    match = re.fullmatch(r"[Uu]sage: (.*(?:\n +\S.*)*)\n+((?s:.*))", text)
    if not match:
        raise ValueError(f"a help text must begin with its usage:\n{text}")
    return [line.strip() for line in match[1].splitlines()], match[2].splitlines()


def render(lines: list[str], heading: str) -> Iterator[str]:
    for line in lines:
        indent = len(line) - len(line.lstrip())
        if not line:
            yield ".PP"
        elif not indent and line.endswith(":"):
            yield f"{heading} {roff(line[0].upper() + line[1:-1])}"
        elif 0 < indent <= MAX_TERM_INDENT:
            term, _, meaning = line.strip().partition("  ")
            yield f".TP\n\\fB{roff(term)}\\fR"
            if meaning:
                yield roff(meaning.strip())
        else:
            yield (".PP\n" if line.startswith("Example") else "") + roff(line.strip())


def man_page(program: str, text: str, commands: dict[str, str], others: list[str]) -> Iterator[str]:
    usage, rest = split_usage(text)
    summary = re.split(r"\.(?: |$)", " ".join(rest))[0]
    yield f'.TH {program.upper()} 1 "" vscsid\n.nh\n.ad l'
    yield f".SH NAME\n{program} \\- {roff(summary[0].lower() + summary[1:])}"
    yield ".SH SYNOPSIS\n" + "\n.br\n".join(map(roff, usage))
    yield ".SH DESCRIPTION"
    yield from render(rest, ".SS")
    if commands:
        yield ".SH COMMANDS"
    for name, help_text in commands.items():
        usage, rest = split_usage(help_text)
        yield f".SS {name}\n{roff(' '.join(usage))}\n.PP"
        yield from render(rest, ".I")
    yield ".SH SEE ALSO\n" + ",\n".join(f"\\fB{roff(other)}\\fR(1)" for other in others)
    yield ".PP\nThe manual is in \\fIshare/doc/vscsid\\fR, under the prefix of this program."


def flags_in(text: str) -> list[str]:
    terms = re.findall(rf"^ {{1,{MAX_TERM_INDENT}}}(-.*?)(?:  |$)", text, re.MULTILINE)
    return re.findall(r"(?<!\S)--?[\w-]+", " ".join(terms))


def completion(program: str, text: str, commands: dict[str, str]) -> str:
    verbs = re.findall(r"^\S+ ([a-z]+)", "\n".join(split_usage(text)[0]), re.MULTILINE)
    return COMPLETION.format(
        program=program,
        function="_" + program.replace("-", "_"),
        words=" ".join([*flags_in(text), *verbs, *commands]),
        cases="".join(
            f"\t\t{name}) words='{' '.join(flags_in(help_text))}' && break ;;\n"
            for name, help_text in commands.items()
        ),
    )


def write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def document(prefix: Path, program: str, others: list[str]) -> None:
    text = subprocess.check_output([prefix / "bin" / program, "--help"], text=True)
    commands = {}
    if program == CLIENT:
        groups = load_groups()
        text = text.partition(f"\n{groups[0]['title']}:\n")[0]  # a list of the same commands
        methods = [method for group in groups for method in group["methods"]]
        commands = {method["name"]: Command(method).parser.format_help() for method in methods}
    page = "\n".join(man_page(program, text, commands, others))
    write(prefix / f"share/man/man1/{program}.1", page + "\n")
    write(
        prefix / "share/bash-completion/completions" / program, completion(program, text, commands)
    )


if __name__ == "__main__":
    folder, *programs = sys.argv[1:]
    sys.argv[0] = CLIENT  # commands' help texts name the program by it
    os.environ["COLUMNS"] = "10000"  # man does the wrapping
    for one in programs:
        document(Path(folder), one, [other for other in programs if other != one])
