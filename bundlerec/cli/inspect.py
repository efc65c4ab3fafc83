"""Describe a data set: sizes, sparsity, cold shares, the leak, and the rules' scores.

usage: bundlerec inspect data=DATA [item_history=published|rebuilt]

  item_history=rebuilt  replace each user's items by those of their training bundles, which cannot leak

example:
  bundlerec inspect data=clothing
"""

import bundlerec
from bundlerec.cli.arguments import TEXT, Arguments, require
from bundlerec.cli.printing import describe_leak, print_rankers, print_table, say


def run(arguments: Arguments) -> None:
    settings = arguments.only(data=TEXT, item_history=TEXT)
    require(settings, "data")
    found = bundlerec.inspect(**settings)
    say(f"{found['users']:,} users, {found['bundles']:,} bundles, {found['items']:,} items\n")
    print_table(
        ["relation", "pairs", "per row", "density"],
        [
            (name, f"{r['pairs']:,}", f"{r['per_row']:.2f}", f"{r['density']:.4%}")
            for name, r in found["relations"].items()
        ],
    )
    say()
    print_table(
        ["split", "users", "users with no history", "pairs whose bundle is not in training"],
        [
            (
                split,
                f"{c['users']:,}",
                f"{c['users_with_no_history']:.1%}",
                f"{c['pairs_with_unsold_bundle']:.1%}",
            )
            for split, c in found["cold"].items()
        ],
    )
    say(f"\n{describe_leak(found['leak'])}\n")
    print_rankers(found["baselines"])
