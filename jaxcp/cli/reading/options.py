"""What the user can say about a file."""

import dataclasses

MISSING = "", "na", "n/a", "n.a.", "nan", "null", "none", "#n/a", "<na>", "nat", "\\n", "--", *"-–—."


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """Each field is the command-line option of that name. None means that the file decides."""

    encoding: str = "utf-8-sig"
    separator: str | None = None
    header_row: int | None = None
    join_names: str | None = None
    decimal: str | None = None
    date_format: str | None = None
    missing: tuple[str, ...] = ()
    sheet: str | None = None
    expected_names: tuple[str, ...] = ()  # columns that the command asks for; they help to find the header

    def __post_init__(self) -> None:
        if self.separator in ("tab", "\\t"):
            object.__setattr__(self, "separator", "\t")
        if self.separator is not None and len(self.separator.encode()) != 1:
            raise ValueError(f"--separator must be one character or 'tab', got {self.separator!r}")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"--decimal must be '.' or ',', got {self.decimal!r}")

    def expecting(self, names: tuple[str, ...]) -> "ReadOptions":
        return dataclasses.replace(self, expected_names=names)

    @property
    def missing_words(self) -> list[str]:
        return [*MISSING, *(word.strip().lower() for word in self.missing)]
