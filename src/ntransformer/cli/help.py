"""`--help`, with the flags grouped by purpose."""

import click

_GROUPS = (
    ("Model", "--model --ctx-size --tokenizer-pre"),
    ("Prompt", "--prompt --file --n-tokens --stop --ignore-eos --prompt-cache --save-prompt"),
    ("Form of the answer", "--json-schema --grammar"),
    ("Chat", "--chat --system --chat-template --reasoning --reasoning-budget"),
    ("Sampling", "--temperature --top-k --top-p --min-p --repeat-penalty --seed"),
    ("Hardware", "--device --vram --ram --threads --streaming --cpu-assist --kv-type --io"),
    ("Speculation", "--draft-model --self-spec --spec --draft-k --draft-nodes"),
    ("Lossy modes", "--skip-threshold --early-exit --requant-q4k"),
    ("Output", "--benchmark --json --verbose --quiet --version --help"),
)
_FEW_FLAGS = 10
_NEAR_TIES = (
    "The model checks every guess. But on the GPU a draft or a batch changes the rounding, and so "
    "can change a token at a near-tie, and the text after it."
)


class _Grouped(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """The flags that only this command has come first."""
        titles = {flag: title for title, flags in _GROUPS for flag in flags.split()}
        sections: dict[str, list[tuple[str, str]]] = {"Options": []}
        sections |= {title: [] for title, _ in _GROUPS}
        for flag in self.get_params(ctx):
            if isinstance(flag, click.Option) and (record := flag.get_help_record(ctx)):
                sections[titles.get(max(flag.opts, key=len), "Options")].append(record)
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)
                    if title == "Speculation":
                        formatter.write_paragraph()
                        formatter.write_text(_NEAR_TIES)


def with_grouped_help(command: click.Command) -> click.Command:
    if len(command.params) <= _FEW_FLAGS or isinstance(command, click.Group):
        return command
    return _Grouped(
        command.name,
        params=command.params,
        callback=command.callback,
        help=command.help,
        epilog=command.epilog,
    )
