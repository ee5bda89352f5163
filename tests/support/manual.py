"""The manual's generated part. Run this file to print it."""

from dunnock.options import FIELDS


def option_table():
    rows = ["| Option | Default | Meaning |", "|---|---|---|"]
    for name, field in FIELDS.items():
        default = "none" if field.default in (None, ()) else f"`{field.default!r}`"
        meaning = field.metadata["meaning"].replace("{", "`{").replace("}", "}`")
        rows.append(f"| `{name}` | {default} | {meaning} |")
    return "\n".join(rows)


if __name__ == "__main__":
    print(option_table())
